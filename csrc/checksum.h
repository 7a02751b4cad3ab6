// The checksum of a slice. It is stored on disk: never change it.
//
// It is a function of the slice's bytes alone. It detects accidents, and is no defence against
// someone who chooses the bytes.
//
// Pad the n bytes with zeros to a multiple of 8, and read them as little-endian 64-bit words w[i].
// With all arithmetic modulo 2^64:
//
//     checksum = length_term(n) + the sum over i of term(w[i], key_at(i))
//
// Each round of a term is a bijection, so a change to one word always changes the checksum. The
// index makes it depend on position. Being a sum, it can be computed in any order.
//
//     no bytes                 0xD6E8FEB86659FD93
//     eight zeros              0x5DB9891BBFA362C8
//     "pdtransfer" in ASCII    0xBE0E7E5039E55620
//     0 to 255, 16 times       0x0292B581A351D5A1
#pragma once
#include <cstdint>

#ifdef __CUDACC__
#define PDT_INLINE __host__ __device__ __forceinline__
#else
#define PDT_INLINE inline __attribute__((always_inline))
#endif

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "words are read little-endian");

namespace pdt {

constexpr uint64_t kStep = 0x9E3779B97F4A7C15ull;
constexpr uint64_t kLength = 0xD6E8FEB86659FD93ull;
// Even, so that a bit of the product depends only on lower bits and each round is a bijection.
constexpr uint32_t kM0 = 0xD2511F52u, kM1 = 0xCD9E8D56u, kM2 = 0x85EBCA6Au, kM3 = 0xC2B2AE36u;

// 32 x 32 -> 64 bits is the widest product that is one instruction on AVX2, NEON and CUDA alike.
PDT_INLINE uint64_t fold(uint64_t x, uint32_t m) { return x ^ uint64_t(uint32_t(x)) * m; }
PDT_INLINE uint64_t turn(uint64_t x) { return x << 32 | x >> 32; }

PDT_INLINE uint64_t key_at(uint64_t word_index) { return (word_index + 1) * kStep; }

PDT_INLINE uint64_t term(uint64_t word, uint64_t key) {
  return fold(turn(fold(turn(fold(turn(fold(word + key, kM0)), kM1)), kM2)), kM3);
}

PDT_INLINE uint64_t length_term(uint64_t bytes) { return (bytes + 1) * kLength; }

}  // namespace pdt
