// The AVX-512 intrinsics that the kernels use, in plain C++ after Intel's descriptions of them, so that their
// AVX-512 code runs on any processor, and under a sanitizer.
#pragma once
#include <cmath>
#include <cstdint>
#include <cstring>

using __m512 = float __attribute__((vector_size(64)));
using __m512i = uint32_t __attribute__((vector_size(64)));
using __m256i = uint16_t __attribute__((vector_size(32)));
using __m512bh = __m512i;

#define EMULATED __attribute__((noinline)) inline
#define EACH_LANE(result, value) \
  for (int i = 0; i < 16; ++i) result[i] = value; \
  return result

// Macros, because clang has these two built in.
#define _mm_getcsr() 0u
#define _mm_setcsr(flags) static_cast<void>(flags)

EMULATED __m512 _mm512_max_ps(__m512 a, __m512 b) { EACH_LANE(a, a[i] > b[i] ? a[i] : b[i]); }
EMULATED __m512 _mm512_min_ps(__m512 a, __m512 b) { EACH_LANE(a, a[i] < b[i] ? a[i] : b[i]); }
EMULATED __m512 _mm512_sqrt_ps(__m512 a) { EACH_LANE(a, std::sqrt(a[i])); }
EMULATED __m512i _mm512_cvtepu16_epi32(__m256i a) { return __builtin_convertvector(a, __m512i); }

EMULATED __m256i _mm512_cvtneps_pbh(__m512 a) {
  __m512i bits = __m512i(a), rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  __m256i out;
  EACH_LANE(out, std::isnan(a[i]) ? bits[i] >> 16 | 0x40 : rounded[i]);
}

EMULATED __m512 _mm512_dpbf16_ps(__m512 sums, __m512bh a, __m512bh b) {
  return sums + __m512(a & 0xFFFF0000) * __m512(b & 0xFFFF0000) + __m512(a << 16) * __m512(b << 16);
}

EMULATED void copy_masked(void* to, const void* from, uint64_t mask) {
  for (int i = 0; i < 64; ++i) {
    if (mask >> i & 1) static_cast<char*>(to)[i] = static_cast<const char*>(from)[i];
  }
}
inline __m512i _mm512_maskz_loadu_epi8(uint64_t mask, const void* from) {
  __m512i x{};
  return copy_masked(&x, from, mask), x;
}
inline __m256i _mm256_maskz_loadu_epi8(uint32_t mask, const void* from) {
  __m256i x{};
  return copy_masked(&x, from, mask), x;
}
inline void _mm512_mask_storeu_epi8(void* to, uint64_t mask, __m512i x) { copy_masked(to, &x, mask); }
inline void _mm256_mask_storeu_epi8(void* to, uint32_t mask, __m256i x) { copy_masked(to, &x, mask); }
