// The sizes and places of the compressed form, which docs/compression.md defines.
#pragma once
#include <cstdint>

#include "checksum.h"

namespace pdt::codec {

// A tile is 16 rows of 256 values. Two rows make a pair, whose exponents fill one row, and whose
// signs and mantissas fill another. Three more rows hold a code of 3 bits for each exponent.
constexpr int kRowBytes = 512, kRows = 16, kPairs = kRows / 2, kCodeRows = 3;
constexpr int kTileBytes = kRows * kRowBytes, kTileValues = kTileBytes / 2;
constexpr int kBodyBytes = (kPairs + kCodeRows) * kRowBytes;
// The same 8 values of each row make a column, whose codes count from one base.
constexpr int kColumnBytes = 16, kColumns = kRowBytes / kColumnBytes;
constexpr int64_t kMostBytes = INT32_MAX;  // of a slice

// From the sum of a column's 128 exponents. The mean, unlike the largest, ignores a few outliers.
PDT_INLINE uint8_t base_of(uint32_t sum) { return uint8_t(sum / 128 - 3); }

// The offsets of a compressed slice's areas. The tiles' bodies begin at 0.
struct Areas {
  uint32_t raw_bytes, room, tiles, tail_bytes, bases, tail, starts, escapes;

  PDT_INLINE Areas(uint32_t bytes, uint32_t codec_room)
      : raw_bytes(bytes),
        room(codec_room < bytes ? codec_room : bytes),
        tiles(bytes / kTileBytes),
        tail_bytes(bytes % kTileBytes),
        bases(tiles * kBodyBytes),
        tail(bases + tiles * kColumns),
        starts(tail + tail_bytes),
        escapes(starts + tiles * 4) {}

  PDT_INLINE uint32_t escape_room() const { return room - escapes; }
  PDT_INLINE bool fits(uint32_t escape_count) const { return escape_count < escape_room(); }
  PDT_INLINE bool may_stay_raw() const { return room == raw_bytes; }
  // How many of a tile's escapes lie inside the room. Nothing else in a stream is an address.
  PDT_INLINE uint32_t escapes_inside(uint32_t start, uint32_t count) const {
    uint32_t left = start < escape_room() ? escape_room() - start : 0;
    return count < left ? count : left;
  }
};

}  // namespace pdt::codec
