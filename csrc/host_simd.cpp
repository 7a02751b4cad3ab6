#include "host_simd.h"

#include <atomic>
#include <cstring>

#include "api.h"
#include "checksum.h"
#include "codec.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace pdt {
namespace {

enum class Store { none, cached, streamed };

namespace portable {
#define TARGET
using Vec = uint64_t;
PDT_INLINE void stream(char* to, Vec x) { memcpy(to, &x, sizeof x); }
PDT_INLINE uint64_t top_bits(Vec x) { return (x >> 7) * 0x0102040810204080 >> 56; }
#include "host_loops.inl"
#include "host_codec_loops.inl"
#undef TARGET
}  // namespace portable

#ifdef __x86_64__
namespace avx2 {
#define TARGET __attribute__((target("avx2")))
using Vec = uint64_t __attribute__((vector_size(32)));
TARGET PDT_INLINE Vec fold(Vec x, uint32_t m) {
  return x ^ Vec(_mm256_mul_epu32(__m256i(x), _mm256_set1_epi64x(m)));
}
TARGET PDT_INLINE Vec turn(Vec x) { return Vec(_mm256_shuffle_epi32(__m256i(x), 0xB1)); }
TARGET PDT_INLINE void stream(char* to, Vec x) {
  _mm256_stream_si256(reinterpret_cast<__m256i*>(to), __m256i(x));
}
TARGET PDT_INLINE uint64_t top_bits(Vec x) { return uint32_t(_mm256_movemask_epi8(__m256i(x))); }
#include "host_loops.inl"
#include "host_codec_loops.inl"
#undef TARGET
}  // namespace avx2

namespace avx512 {
#define TARGET __attribute__((target("avx512bw")))
using Vec = uint64_t __attribute__((vector_size(64)));
// With full masks these are the plain instructions, whose intrinsics make GCC 12 warn.
TARGET PDT_INLINE Vec fold(Vec x, uint32_t m) {
  return x ^ Vec(_mm512_maskz_mul_epu32(0xFF, __m512i(x), _mm512_set1_epi64(m)));
}
TARGET PDT_INLINE Vec turn(Vec x) {
  return Vec(_mm512_maskz_shuffle_epi32(0xFFFF, __m512i(x), _MM_PERM_CDAB));
}
TARGET PDT_INLINE void stream(char* to, Vec x) {
  _mm512_stream_si512(reinterpret_cast<__m512i*>(to), __m512i(x));
}
TARGET PDT_INLINE uint64_t top_bits(Vec x) { return _mm512_movepi8_mask(__m512i(x)); }
#include "host_loops.inl"
#include "host_codec_loops.inl"
#undef TARGET
}  // namespace avx512
#endif

const Loops* widest([[maybe_unused]] int limit) {
#ifdef __x86_64__
  __builtin_cpu_init();
  if (limit >= 64 && __builtin_cpu_supports("avx512bw")) return &avx512::kLoops;
  if (limit >= 32 && __builtin_cpu_supports("avx2")) return &avx2::kLoops;
#endif
  return &portable::kLoops;
}

std::atomic<const Loops*> chosen{widest(64)};

}  // namespace

const Loops& loops() { return *chosen.load(std::memory_order_relaxed); }

void finish_stores() {
#ifdef __x86_64__
  _mm_sfence();
#endif
}

}  // namespace pdt

int pdt_host_limit_width(int bytes) {
  pdt::chosen = pdt::widest(bytes);
  return pdt::loops().width;
}
