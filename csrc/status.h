// How failures cross the C interface: thrown inside, a status and a message outside.
#pragma once
#include <cstdarg>
#include <cstdio>
#include <exception>

#include "api.h"

namespace pdt {

struct Failure {
  int status;
};

inline thread_local char message[400];

[[noreturn]] __attribute__((format(printf, 2, 3))) inline void fail(int status, const char* format,
                                                                    ...) {
  va_list values;
  va_start(values, format);
  vsnprintf(message, sizeof message, format, values);
  va_end(values);
  throw Failure{status};
}

template <class Body>
int guarded(Body&& body) noexcept {
  try {
    body();
    return PDT_OK;
  } catch (const Failure& failure) {
    return failure.status;
  } catch (const std::exception& error) {
    snprintf(message, sizeof message, "%s", error.what());
    return PDT_FAILED;
  }
}

}  // namespace pdt
