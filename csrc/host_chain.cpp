// The chain of SHA-256 digests that keys are cut from.
#include <array>
#include <cstring>
#include <vector>

#include "host_list.h"
#include "status.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>
#endif

namespace pdt {
namespace {

struct ArrayReader {
  const char* tokens;

  bool read(int64_t first, int64_t count, uint32_t* out) const {
    __builtin_prefetch(tokens + 4 * first + 1024);
    memcpy(out, tokens + 4 * first, 4 * count);
    return true;
  }
};

#ifdef __x86_64__
#define TARGET __attribute__((target("sha,sse4.1")))

constexpr int64_t kBlockWords = 16, kDigestWords = 8;

// FIPS 180-4's constants: the first 32 fractional bits of a root of each of the first primes.
template <size_t count>
constexpr std::array<uint32_t, count> roots_of_primes(int degree) {
  std::array<uint32_t, count> roots{};
  for (size_t found = 0, prime = 2; found < count; ++prime) {
    size_t divisor = 2;
    while (prime % divisor) ++divisor;
    if (divisor < prime) continue;
    uint64_t root = 0;
    for (uint64_t bit = 1ull << 35; bit; bit /= 2) {
      __uint128_t power = 1;
      for (int i = 0; i < degree; ++i) power *= root | bit;
      if (power <= __uint128_t(prime) << 32 * degree) root |= bit;
    }
    roots[found++] = uint32_t(root);
  }
  return roots;
}
constexpr auto kStart = roots_of_primes<8>(2);
constexpr auto kRounds = roots_of_primes<64>(3);

const bool has_sha = [] {
  unsigned a, b, c, d;
  return __get_cpuid(1, &a, &b, &c, &d) && (c & bit_SSE4_1) &&
         __get_cpuid_count(7, 0, &a, &b, &c, &d) && (b & bit_SHA);
}();

TARGET inline __m128i load(const void* from) {
  return _mm_loadu_si128(static_cast<const __m128i*>(from));
}
TARGET inline __m128i swap_bytes(__m128i words) {
  return _mm_shuffle_epi8(words, _mm_set_epi64x(0x0c0d0e0f08090a0b, 0x0405060700010203));
}

// The eight words, in the two registers that the instructions want.
struct State {
  __m128i abef, cdgh;

  TARGET State()
      : abef(_mm_set_epi32(kStart[0], kStart[1], kStart[4], kStart[5])),
        cdgh(_mm_set_epi32(kStart[2], kStart[3], kStart[6], kStart[7])) {}

  TARGET __attribute__((always_inline)) void add(const uint32_t* block) {
    __m128i x = abef, y = cdgh, w[4];
#pragma GCC unroll 16
    for (int i = 0; i < 16; ++i) {
      if (i < 4) {
        w[i] = swap_bytes(load(block + 4 * i));
      } else {
        __m128i last = w[(i + 3) % 4], sum = _mm_sha256msg1_epu32(w[i % 4], w[(i + 1) % 4]);
        sum = _mm_add_epi32(sum, _mm_alignr_epi8(last, w[(i + 2) % 4], 4));
        w[i % 4] = _mm_sha256msg2_epu32(sum, last);
      }
      __m128i four = _mm_add_epi32(w[i % 4], load(&kRounds[4 * i]));
      y = _mm_sha256rnds2_epu32(y, x, four);
      x = _mm_sha256rnds2_epu32(x, y, _mm_unpackhi_epi64(four, four));
    }
    abef = _mm_add_epi32(abef, x);
    cdgh = _mm_add_epi32(cdgh, y);
  }

  TARGET void write_digest(uint32_t* to) const {
    __m128i* halves = reinterpret_cast<__m128i*>(to);
    _mm_storeu_si128(halves, swap_bytes(_mm_shuffle_epi32(_mm_unpackhi_epi64(cdgh, abef), 0x1B)));
    _mm_storeu_si128(halves + 1,
                     swap_bytes(_mm_shuffle_epi32(_mm_unpacklo_epi64(cdgh, abef), 0x1B)));
  }
};

// Each round waits for the one before, which leaves most of the processor idle. So the next
// chunk's tokens are read between this chunk's blocks, where it costs next to nothing.
template <class Reader>
TARGET bool hash(const char* seed, Reader reader, int64_t size, int64_t chunks, int64_t keep,
                 char* out) {
  const int64_t used = kDigestWords + size, words = (used + 3 + 15) / kBlockWords * kBlockWords;
  std::vector<uint32_t> messages(2 * words);
  uint32_t *message = messages.data(), *next = message + words;
  for (uint32_t* padded : {message, next}) {
    uint64_t bits = __builtin_bswap64(32 * used);
    padded[used] = 0x80;
    memcpy(padded + words - 2, &bits, 8);
  }
  memcpy(message, seed, 4 * kDigestWords);
  if (!reader.read(0, size, message + kDigestWords)) return false;
  for (int64_t chunk = 1; chunk <= chunks; ++chunk, out += keep, std::swap(message, next)) {
    State state;
    for (int64_t at = 0; at < words; at += kBlockWords) {
      state.add(message + at);
      if (chunk == chunks || at >= size) continue;
      int64_t first = chunk * size + at;
      uint32_t* to = next + kDigestWords + at;
      bool whole = size - at >= kBlockWords;  // a constant count is unrolled
      if (!(whole ? reader.read(first, kBlockWords, to) : reader.read(first, size - at, to)))
        return false;
    }
    state.write_digest(next);
    memcpy(out, next, keep);
  }
  return true;
}

template <class Reader>
bool chain(const char* seed, Reader reader, int64_t size, int64_t chunks, int64_t keep, char* out) {
  bool done = false;
  if (has_sha) guarded([&] { done = !chunks || hash(seed, reader, size, chunks, keep, out); });
  return done;
}
#else
template <class Reader>
bool chain(const char*, Reader, int64_t, int64_t, int64_t, char*) {
  return false;
}
#endif

}  // namespace
}  // namespace pdt

int pdt_chain(const char* seed, const char* tokens, int64_t chunk_tokens, int64_t chunks,
              int64_t keep, char* out) {
  return pdt::chain(seed, pdt::ArrayReader{tokens}, chunk_tokens, chunks, keep, out);
}

int pdt_chain_tokens(const char* seed, const PdtList* tokens, const PdtList* samples,
                     int64_t chunk_tokens, int64_t keep, char* out, int64_t count) {
  if (count != tokens->length) return false;  // another thread has changed it
  pdt::ListReader reader{tokens, samples};
  uint32_t unused;
  for (int64_t i = count - count % chunk_tokens; i < count; ++i)
    if (!reader.read(i, 1, &unused)) return false;
  return pdt::chain(seed, reader, chunk_tokens, count / chunk_tokens, keep, out);
}

int pdt_read_tokens(const PdtList* tokens, const PdtList* samples, uint32_t* out, int64_t count) {
  return count == tokens->length && pdt::ListReader{tokens, samples}.read(0, count, out);
}
