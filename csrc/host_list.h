// Reads token ids out of a CPython list. Through Python's own functions that takes longer than
// hashing them. pdtransfer/hashing.py checks that the interpreter lays its objects out like this.
#pragma once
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
  const PdtList *list, *samples;

  // False at an item that is not a plain int of one digit.
  __attribute__((always_inline)) bool read(int64_t first, int64_t count, uint32_t* out) const {
    constexpr int64_t kAhead = 256;  // each int is an allocation of its own
    const PdtInt* const* items = list->items + first;
    const PdtInt* const* later = first + kAhead + count <= list->length ? items + kAhead : items;
    const PdtInt *zero = samples->items[0], *one = samples->items[1], *most = samples->items[2];
    const void* type = one->type;
    // Newer versions flag the small ints that they never free.
    const int64_t one_digit = most->sign_and_length, small = one->sign_and_length;
#pragma GCC unroll 16
    for (int64_t i = 0; i < count; ++i) {
      __builtin_prefetch(&later[i]->sign_and_length);
      const PdtInt* item = items[i];
      if (__builtin_expect(item->type == type && item->sign_and_length == one_digit, 1))
        out[i] = item->digit;
      else if (item->type == type && item->sign_and_length == small)
        out[i] = item->digit;
      else if (item == zero)
        out[i] = 0;
      else
        return false;
    }
    return true;
  }
};

}  // namespace pdt
