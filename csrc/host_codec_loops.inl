// One tile of the codec. Included once for each vector width, after host_loops.inl and top_bits.

using Lane = uint64_t;
#include "codec_words.inl"

TARGET PDT_INLINE Vec load(const char* from) {
  Vec x;
  memcpy(&x, from, kWidth);
  return x;
}
TARGET PDT_INLINE void put(char* to, Vec x) { memcpy(to, &x, kWidth); }

// A tile's exponents, and a bit for each that is set if it escapes.
struct Exponents {
  alignas(64) char bytes[codec::kTileValues];
  uint64_t flags[codec::kTileValues / 64];

  TARGET PDT_INLINE void set(int at, Vec exponents, Vec codes) {
    put(bytes + at, exponents);
    uint64_t bits = top_bits(escape_flags(codes));
    memcpy(reinterpret_cast<char*>(flags) + at / 8, &bits, kWidth / 8);
  }

  template <class Visit>
  TARGET PDT_INLINE void each_escape(Visit visit) {
    for (int word = 0; word < codec::kTileValues / 64; ++word)
      for (uint64_t bits = flags[word]; bits; bits &= bits - 1)
        visit(bytes[word * 64 + __builtin_ctzll(bits)]);
  }
};

// A row in which each byte is its column's base.
struct BaseRow {
  alignas(64) char bytes[codec::kRowBytes];

  TARGET PDT_INLINE explicit BaseRow(const char* bases) {
    for (int column = 0; column < codec::kColumns; ++column)
      memset(bytes + column * codec::kColumnBytes, bases[column], codec::kColumnBytes);
  }
};

TARGET PDT_INLINE void choose_bases(const char* raw, char* bases) {
  alignas(64) uint64_t sums[codec::kRowBytes / 8];
  for (int at = 0; at < codec::kRowBytes; at += kWidth) {
    Vec sum{};
    for (int row = 0; row < codec::kRows; ++row)
      sum += wide_exponents(load(raw + row * codec::kRowBytes + at));
    put(reinterpret_cast<char*>(sums) + at, sum);
  }
  for (int column = 0; column < codec::kColumns; ++column)  // the product's top adds up the halves
    bases[column] = codec::base_of((sums[2 * column] + sums[2 * column + 1]) * kHalves >> 48);
}

TARGET int compress(const char* raw, char* body, char* bases, char* escapes) {
  using namespace codec;
  choose_bases(raw, bases);
  BaseRow base_row(bases);
  Exponents all;
  for (int at = 0; at < kRowBytes; at += kWidth) {
    Vec codes[kPairs], words[kCodeRows], base = load(base_row.bytes + at);
    for (int pair = 0; pair < kPairs; ++pair) {
      const char* rows = raw + 2 * pair * kRowBytes + at;
      Vec first = load(rows), second = load(rows + kRowBytes);
      Vec exponents = exponents_of(first, second);
      put(body + pair * kRowBytes + at, rests_of(first, second));
      codes[pair] = codes_of(exponents, base);
      all.set(pair * kRowBytes + at, exponents, codes[pair]);
    }
    pack_codes(codes, words);
    for (int i = 0; i < kCodeRows; ++i) put(body + (kPairs + i) * kRowBytes + at, words[i]);
  }
  int count = 0;
  all.each_escape([&](char exponent) { escapes[count++] = exponent; });
  return count;
}

TARGET void decompress(char* raw, const char* body, const char* bases, const char* escapes,
                       int most) {
  using namespace codec;
  BaseRow base_row(bases);
  Exponents all;
  for (int at = 0; at < kRowBytes; at += kWidth) {
    Vec codes[kPairs], words[kCodeRows], base = load(base_row.bytes + at);
    for (int i = 0; i < kCodeRows; ++i) words[i] = load(body + (kPairs + i) * kRowBytes + at);
    unpack_codes(words, codes);
    for (int pair = 0; pair < kPairs; ++pair)
      all.set(pair * kRowBytes + at, exponents_from(codes[pair], base), codes[pair]);
  }
  int count = 0;
  all.each_escape([&](char& exponent) { exponent = count < most ? escapes[count++] : 0; });
  for (int at = 0; at < kTileValues; at += kWidth) {
    Vec exponents = load(all.bytes + at), rests = load(body + at);
    char* rows = raw + at + at / kRowBytes * kRowBytes;
    put(rows, first_row(exponents, rests));
    put(rows + kRowBytes, second_row(exponents, rests));
    __builtin_prefetch(body + kBodyBytes + at);
  }
}

constexpr Loops kLoops{kWidth, move<false>, move<true>, scan, compress, decompress};
