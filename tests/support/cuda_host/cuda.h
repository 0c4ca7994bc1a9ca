// As much of CUDA as Turnout's kernels use, for an ordinary C++ compiler. scheduler.cpp runs the threads.
#pragma once

#define __CUDACC__
#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
// Blocks run one after another, so they can all have the same memory.
#define __shared__ static

struct Coordinate {
  unsigned x;
};

extern "C" {
extern Coordinate threadIdx, blockIdx, gridDim;
void __syncthreads();
float __shfl_xor_sync(unsigned lanes, float value, int distance);
int run_grid(void (*thread)(void**), void** parameters, unsigned blocks, unsigned threads);
float exp2f(float), expm1f(float), logf(float), log1pf(float), sqrtf(float), fabsf(float), rintf(float);
float fmaxf(float, float), fminf(float, float), ldexpf(float, int), fmaf(float, float, float);
}

#define __trap __builtin_trap
#define __sinf __builtin_sinf
#define __cosf __builtin_cosf
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float __fdividef(float x, float y) { return x / y; }
inline float __fmul_rn(float x, float y) { return x * y; }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline void atomicMax(unsigned* most, unsigned value) { *most = value > *most ? value : *most; }
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  unsigned chosen = 0;
  for (int i = 0; i < 4; ++i) chosen |= ((high * (1ull << 32) | low) >> 8 * (selector >> 4 * i & 7) & 0xFF) << 8 * i;
  return chosen;
}

inline float half_to_float(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
inline unsigned float_to_half(float x) { return __builtin_bit_cast(unsigned short, _Float16(x)); }
inline unsigned float_to_bfloat(float x) {
  const unsigned bits = __builtin_bit_cast(unsigned, x);
  return x != x ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

// To nearest even, and saturating. With 3 bits of mantissa it is e4m3, and with 2, e5m2.
template <int MANTISSA>
unsigned float_to_fp8(float x) {
  if (x != x) return 0x7F;
  const int lowest = MANTISSA == 3 ? -6 : -14;
  const float size = fminf(fabsf(x), MANTISSA == 3 ? 448 : 57344);
  const int exponent = fmaxf(int(__float_as_uint(size) >> 23) - 127, lowest);
  return __float_as_uint(x) >> 31 << 7 | ((exponent - lowest << MANTISSA) + int(rintf(ldexpf(size, MANTISSA - exponent))));
}

// Calls a kernel as the driver does, with the address of each argument.
template <class... Parameters>
void call(void (*kernel)(Parameters...), void** addresses) {
  struct InOrder {
    InOrder(void (*kernel)(Parameters...), Parameters... arguments) { kernel(arguments...); }
  };
  InOrder{kernel, *static_cast<Parameters*>(*addresses++)...};
}
