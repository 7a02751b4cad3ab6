// The host's inner loops, one set for each vector width.
#pragma once
#include <cstdint>

namespace pdt {

// One head's tokens within one block. `run_bytes` is a multiple of 8.
struct Tile {
  char* paged;
  char* packed;
  int64_t tokens, parts, run_bytes, token_stride, part_stride;
  uint64_t first_word;
  int64_t ahead;  // from this tile's source to the next one's, which the hardware cannot guess
  bool bypass_cache;
};

struct Loops {
  int width;
  // Each returns the sum of the terms of what it read.
  uint64_t (*pack)(const Tile& tile);
  uint64_t (*unpack)(const Tile& tile);
  uint64_t (*scan)(const char* data, int64_t bytes, uint64_t first_word);
  // One of the codec's tiles. `compress` returns how many escapes it wrote, and `decompress` reads
  // at most `most`.
  int (*compress)(const char* raw, char* body, char* bases, char* escapes);
  void (*decompress)(char* raw, const char* body, const char* bases, const char* escapes, int most);
};

const Loops& loops();

// Orders stores that bypassed the cache before whatever announces them.
void finish_stores();

}  // namespace pdt
