// What the shared arithmetic needs from a device. No standard header is included for a GPU,
// because NVRTC has none.
//
// Each function here is a template over V, which is `float` on a GPU and a vector of floats on a CPU, or over
// U, its unsigned counterpart. A CPU declares `power_of_two`, `magnitude` and `reciprocal` for its vectors.
#pragma once

#ifdef __CUDACC__
#define TURNOUT_INLINE __device__ __forceinline__
TURNOUT_INLINE float power_of_two(float x) { return exp2f(x); }
TURNOUT_INLINE float magnitude(float x) { return fabsf(x); }
TURNOUT_INLINE float reciprocal(float x) { return __fdividef(1.0f, x); }
#else
#include <cmath>

#include "../cpu/vector.h"
TURNOUT_INLINE float power_of_two(float x) { return power_of_two(splat(x))[0]; }
TURNOUT_INLINE float reciprocal(float x) { return 1.0f / x; }
#endif

constexpr float LOG2_E = 1.4426950408889634f;
