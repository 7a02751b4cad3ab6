// The codec's arithmetic, on all the bytes of a word at once. The host and CUDA kernels include it
// after TARGET, Vec, and Lane: the integer that a Vec is made of.

constexpr Lane kBytes = Lane(~Lane(0)) / 0xFF, kHalves = Lane(~Lane(0)) / 0xFFFF;
constexpr Lane kTopBits = 0x80 * kBytes, kLowBits = 0x7F * kBytes, kCodeBits = 7 * kBytes;

// Each value's exponent, in 16 bits, so that a column's can be added up.
TARGET PDT_INLINE Vec wide_exponents(Vec row) { return row >> 7 & 0xFF * kHalves; }

// Of a pair of rows, with the first row's in the even bytes.
TARGET PDT_INLINE Vec exponents_of(Vec first, Vec second) {
  return wide_exponents(first) | (second << 1 & 0xFF00 * kHalves);
}

// The same for the rest of each value: its sign, above its mantissa.
TARGET PDT_INLINE Vec rests_of(Vec first, Vec second) {
  return (first & 0x7F * kHalves) | (first >> 8 & 0x80 * kHalves) |
         (second << 8 & 0x7F00 * kHalves) | (second & 0x8000 * kHalves);
}

TARGET PDT_INLINE Vec first_row(Vec exponents, Vec rests) {
  return (rests << 8 & 0x8000 * kHalves) | (exponents << 7 & 0x7F80 * kHalves) |
         (rests & 0x7F * kHalves);
}

TARGET PDT_INLINE Vec second_row(Vec exponents, Vec rests) {
  return (rests & 0x8000 * kHalves) | (exponents >> 1 & 0x7F80 * kHalves) |
         (rests >> 8 & 0x7F * kHalves);
}

// An exponent's distance from its base, modulo 256, or 7 for an escape: one that is too far.
TARGET PDT_INLINE Vec codes_of(Vec exponents, Vec bases) {
  Vec distance = ((exponents | kTopBits) - (bases & kLowBits)) ^ (~(exponents ^ bases) & kTopBits);
  Vec far = (((distance & kLowBits) + (0x80 - 7) * kBytes) | distance) & kTopBits;
  return (distance & kCodeBits) | ((far >> 4) - (far >> 7));
}

TARGET PDT_INLINE Vec exponents_from(Vec codes, Vec bases) {
  return ((bases & kLowBits) + codes) ^ (bases & kTopBits);
}

// The top bit of each byte whose code is an escape.
TARGET PDT_INLINE Vec escape_flags(Vec codes) { return (codes + (0x80 - 7) * kBytes) & kTopBits; }

// The codes of 8 pairs, in 3 words. The last two pairs' take the bits that the others leave.
TARGET PDT_INLINE void pack_codes(const Vec* codes, Vec* words) {
  words[0] = codes[0] | codes[1] << 3 | (codes[6] & 3 * kBytes) << 6;
  words[1] = codes[2] | codes[3] << 3 | (codes[7] & 3 * kBytes) << 6;
  words[2] = codes[4] | codes[5] << 3 | (codes[6] & 4 * kBytes) << 4 | (codes[7] & 4 * kBytes) << 5;
}

TARGET PDT_INLINE void unpack_codes(const Vec* words, Vec* codes) {
  for (int i = 0; i < codec::kCodeRows; ++i) {
    codes[2 * i] = words[i] & kCodeBits;
    codes[2 * i + 1] = words[i] >> 3 & kCodeBits;
  }
  codes[6] = (words[0] >> 6 & 3 * kBytes) | (words[2] >> 4 & 4 * kBytes);
  codes[7] = (words[1] >> 6 & 3 * kBytes) | (words[2] >> 5 & 4 * kBytes);
}
