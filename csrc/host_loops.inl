// Included once for each vector width, after TARGET, Vec, and its fold, turn and stream.

constexpr int kWidth = sizeof(Vec);

TARGET PDT_INLINE Vec terms(Vec words, Vec keys) {
  return fold(turn(fold(turn(fold(turn(fold(words + keys, kM0)), kM1)), kM2)), kM3);
}

struct Sum {
  Vec wide, lane_keys;
  uint64_t narrow;
};

TARGET PDT_INLINE void start(Sum& sum) {
  uint64_t keys[kWidth / 8];
  for (int i = 0; i < kWidth / 8; ++i) keys[i] = i * kStep;
  sum = Sum{};
  memcpy(&sum.lane_keys, keys, kWidth);
}

TARGET PDT_INLINE uint64_t total(const Sum& sum) {
  uint64_t lanes[kWidth / 8], all = sum.narrow;
  Vec wide = sum.wide;
  memcpy(lanes, &wide, kWidth);
  for (uint64_t lane : lanes) all += lane;
  return all;
}

// Each word is read once, so the sum covers exactly what was stored, whoever else is writing.
template <Store store>
TARGET PDT_INLINE void run(char* to, const char* from, int64_t bytes, int64_t ahead, uint64_t key,
                           Sum& sum) {
  Vec keys = sum.lane_keys + key;
  int64_t at = 0;
  for (; at + kWidth <= bytes; at += kWidth, keys += kWidth / 8 * kStep) {
    Vec words;
    memcpy(&words, from + at, kWidth);
    __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(from) + at + ahead), 0, 2);
    if constexpr (store == Store::cached) memcpy(to + at, &words, kWidth);
    if constexpr (store == Store::streamed) stream(to + at, words);
    sum.wide += terms(words, keys);
  }
  for (key += at / 8 * kStep; at + 8 <= bytes; at += 8, key += kStep) {
    uint64_t word;
    memcpy(&word, from + at, 8);
    if constexpr (store != Store::none) memcpy(to + at, &word, 8);
    sum.narrow += term(word, key);
  }
}

template <bool unpack, Store store>
TARGET uint64_t move_as(const Tile tile) {
  Sum sum;
  start(sum);
  char* packed = tile.packed;
  uint64_t key = key_at(tile.first_word);
  for (int64_t token = 0; token < tile.tokens; ++token) {
    for (int64_t part = 0; part < tile.parts; ++part) {
      char* paged = tile.paged + token * tile.token_stride + part * tile.part_stride;
      run<store>(unpack ? paged : packed, unpack ? packed : paged, tile.run_bytes, tile.ahead, key,
                 sum);
      packed += tile.run_bytes;
      key += tile.run_bytes / 8 * kStep;
    }
  }
  return total(sum);
}

template <bool unpack>
uint64_t move(const Tile& tile) {
  // Streaming needs aligned vectors, and pays only for whole cache lines.
  uintptr_t places = unpack ? uintptr_t(tile.paged) | tile.token_stride | tile.part_stride
                            : uintptr_t(tile.packed);
  bool streamed = tile.bypass_cache && (places | tile.run_bytes) % 64 == 0;
  return streamed ? move_as<unpack, Store::streamed>(tile) : move_as<unpack, Store::cached>(tile);
}

TARGET uint64_t scan(const char* data, int64_t bytes, uint64_t first_word) {
  Sum sum;
  start(sum);
  run<Store::none>(nullptr, data, bytes, 4096, key_at(first_word), sum);
  if (bytes % 8) {
    uint64_t last = 0;
    memcpy(&last, data + bytes / 8 * 8, bytes % 8);
    sum.narrow += term(last, key_at(first_word + bytes / 8));
  }
  return total(sum);
}
