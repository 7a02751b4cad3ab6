// Reads token ids out of a CPython list. Through Python's own functions that takes longer than
// hashing them. pdtransfer/hashing.py checks that the interpreter lays its objects out like this.
#pragma once
#include <algorithm>

#include "api.h"

struct PdtInt {
  int64_t references;
  const void* type;
  int64_t sign_and_length;  // its encoding depends on the version, so it is only compared
  uint32_t digit;
};

struct PdtList {
  int64_t references;
  const void* type;
  int64_t length;
  const PdtInt* const* items;
};

namespace pdt {

struct ListReader {
  const PdtList* list;
  const PdtInt *zero, *one;

  // False at an item that is not a plain int of one digit.
  bool read(int64_t first, int64_t count, uint32_t* out) const {
    constexpr int64_t kAhead = 64;  // each int is an allocation of its own
    const PdtInt* const* items = list->items;
    const void* type = one->type;
    const int64_t one_digit = one->sign_and_length, last = list->length - 1;
    for (int64_t i = first; i < first + count; ++i) {
      __builtin_prefetch(&items[std::min(i + kAhead, last)]->sign_and_length);
      const PdtInt* item = items[i];
      if (__builtin_expect(item->type == type && item->sign_and_length == one_digit, 1))
        *out++ = item->digit;
      else if (item == zero)
        *out++ = 0;
      else
        return false;
    }
    return true;
  }
};

}  // namespace pdt
