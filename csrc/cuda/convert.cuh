// Conversions between fp32 and pairs of 16-bit floats, the first of which is a word's low half.
// This is the only PTX in the kernels: NVRTC has no cuda_fp16.h unless a toolkit is installed.
#pragma once
#include "../common/device.h"

struct bf16 {
  unsigned short bits;
};

struct fp16 {
  unsigned short bits;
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
#else
TURNOUT_INLINE float widen(fp16, unsigned pair, int half) { return half_to_float(pair >> 16 * half); }
TURNOUT_INLINE unsigned narrow(bf16, float a, float b) { return float_to_bfloat(a) | float_to_bfloat(b) << 16; }
TURNOUT_INLINE unsigned narrow(fp16, float a, float b) { return float_to_half(a) | float_to_half(b) << 16; }
#endif
