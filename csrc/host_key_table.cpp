// Searches the table that pdtransfer/cache/key_table.py keeps.
#include <cstring>

#include "api.h"

int64_t pdt_leading_keys(const char* table, int64_t buckets, const char* keys, int64_t count) {
  constexpr int64_t kKeyBytes = 16, kBucketBytes = 64, kAhead = 16;
  auto key_at = [](const char* place) {
    __uint128_t key;
    memcpy(&key, place, kKeyBytes);
    return key;
  };
  auto bucket_of = [&](int64_t i) {
    uint32_t hash;
    memcpy(&hash, keys + i * kKeyBytes, sizeof hash);
    return table + (hash & (buckets - 1)) * kBucketBytes;
  };
  for (int64_t i = 0; i < count; ++i) {
    if (i + kAhead < count) __builtin_prefetch(bucket_of(i + kAhead));
    __uint128_t key = key_at(keys + i * kKeyBytes);
    bool found = false;
    for (int64_t at = 0; at < kBucketBytes; at += kKeyBytes)
      found |= key_at(bucket_of(i) + at) == key;
    if (!found || !key) return i;  // zero is an empty place
  }
  return count;
}
