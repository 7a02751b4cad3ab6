// The compressed form of bfloat16 KV, which is codec 1. It is sent and stored: never change it.
//
// Neighbouring values have exponents that lie close together, so most are written in 3 bits.
//
// A packed slice is cut into tiles of 8,192 bytes, and what is left is its tail. A tile is 16 rows
// of 256 little-endian values. Rows 2p and 2p + 1 make pair p, whose 512 values take turns: the
// first row's first, the second row's first, and so on. A column is the same 16 places of all 8
// pairs, which are 8 values of each row.
//
// - A value's exponent is its bits 7 to 14.
// - Its rest is a byte with the sign on top of the 7 bits of the mantissa.
// - A column's base is the sum of its 128 exponents, divided by 128 and rounded down, less 3,
//   modulo 256.
// - A value's code is its exponent less the base, modulo 256, if that is under 7. Otherwise it is 7.
// - An escape is the exponent of a value whose code is 7.
//
// With T tiles, these areas follow one another:
//
//     5,632 T bytes   each tile's body: 512 rests for each pair, then three rows of codes
//     32 T            each tile's bases
//     under 8,192     the tail, as it is
//     4 T             for each tile, how many escapes the earlier ones have
//     one for each    the escapes, tile by tile and pair by pair
//
// With c0 to c7 the codes at one place in the eight pairs, the three rows have these bytes there:
//
//     c0 | c1 << 3 | (c6 & 3) << 6
//     c2 | c3 << 3 | (c7 & 3) << 6
//     c4 | c5 << 3 | (c6 >> 2) << 6 | (c7 >> 2) << 7
//
// A slice has a room: its raw size on the wire, and 74% of that in the cache, which allows about
// one escape in ten values. It is compressed only if that makes it shorter than its room, and if it
// is under 2 GiB. Only the escapes' places depend on the data, and one beyond the room reads as
// zero. So no damage makes a kernel read or write out of bounds. It can only give wrong bytes, which
// fail their checksum, since that is of the raw bytes.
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
