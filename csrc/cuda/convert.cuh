// Conversions between fp32 and pairs of 16-bit or 8-bit numbers, the first of which has the low bits.
// This is the only PTX in the kernels: NVRTC has no cuda_fp16.h unless a toolkit is installed.
#pragma once
#include "../common/device.h"

struct bf16 {
  unsigned short bits;
};

struct fp16 {
  unsigned short bits;
};

struct e4m3 {
  unsigned char bits;
};

struct e5m2 {
  unsigned char bits;
};

struct int8 {
  unsigned char bits;
};

TURNOUT_INLINE float widen(bf16, unsigned pair, int half) {
  return __uint_as_float(half ? pair & 0xFFFF0000u : pair << 16);
}

#ifdef __CUDA_ARCH__
TURNOUT_INLINE float widen(fp16, unsigned pair, int half) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<unsigned short>(pair >> 16 * half)));
  return value;
}

// Needs sm_80, as bf16 matmuls do.
TURNOUT_INLINE unsigned narrow(bf16, float first, float second) {
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  return pair;
}

TURNOUT_INLINE unsigned narrow(fp16, float first, float second) {
  unsigned pair;
  asm("{ .reg .f16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b}; }"
      : "=r"(pair)
      : "f"(first), "f"(second));
  return pair;
}

// These two need sm_89, as fp8 matmuls do. They saturate.
TURNOUT_INLINE unsigned narrow(e4m3, float first, float second) {
  unsigned short pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(first), "f"(second));
  return pair;
}

TURNOUT_INLINE unsigned narrow(e5m2, float first, float second) {
  unsigned short pair;
  asm("cvt.rn.satfinite.e5m2x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(first), "f"(second));
  return pair;
}

// The larger of `a` and the magnitude of `b`. Unlike `fmaxf`, it gives NaN if either is NaN. Needs sm_80.
TURNOUT_INLINE float max_magnitude(float a, float b) {
  float larger;
  asm("{ .reg .f32 b; abs.f32 b, %2; max.NaN.f32 %0, %1, b; }" : "=f"(larger) : "f"(a), "f"(b));
  return larger;
}

// 16 bytes in one store. The compiler sometimes splits the same assignment into four.
TURNOUT_INLINE void write_word(void* address, const unsigned (&parts)[4]) {
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(parts[0]), "r"(parts[1]), "r"(parts[2]),
               "r"(parts[3])
               : "memory");
}
#else
TURNOUT_INLINE float widen(fp16, unsigned pair, int half) { return half_to_float(pair >> 16 * half); }
TURNOUT_INLINE unsigned narrow(bf16, float a, float b) { return float_to_bfloat(a) | float_to_bfloat(b) << 16; }
TURNOUT_INLINE unsigned narrow(fp16, float a, float b) { return float_to_half(a) | float_to_half(b) << 16; }
TURNOUT_INLINE unsigned narrow(e4m3, float a, float b) { return float_to_fp8<3>(a) | float_to_fp8<3>(b) << 8; }
TURNOUT_INLINE unsigned narrow(e5m2, float a, float b) { return float_to_fp8<2>(a) | float_to_fp8<2>(b) << 8; }
TURNOUT_INLINE float max_magnitude(float a, float b) { return a != a || a > fabsf(b) ? a : fabsf(b); }
TURNOUT_INLINE void write_word(void* address, const unsigned (&parts)[4]) { __builtin_memcpy(address, parts, 16); }
#endif

// The sum rounds to a whole number, which is then in the low bits. A conversion instruction would be slower.
TURNOUT_INLINE unsigned narrow(int8, float first, float second) {
  const auto whole = [](float x) { return __float_as_uint(fminf(fmaxf(x, -127.0f), 127.0f) + 0x1.8p23f); };
  return __byte_perm(whole(first), whole(second), 0x40);
}
