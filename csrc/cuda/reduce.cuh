// Reductions over a block's threads, in an order that never varies.
#pragma once
#include "pack.cuh"

constexpr int WARP = 32;

// Gives each of LANES neighbouring threads their sum. The whole warp must call it.
template <int LANES>
TURNOUT_INLINE float lanes_sum(float value) {
  static_assert(WARP % LANES == 0);
  UNROLLED(step, 5) if (1 << step < LANES) value += __shfl_xor_sync(0xFFFFFFFFu, value, 1 << step);
  return value;
}

// Gives every thread each of the N results. All threads of the block must call it.
template <int THREADS, int N>
TURNOUT_INLINE void reduce(float (&values)[N], auto combine) {
  UNROLLED(step, 5) UNROLLED(n, N) {
    values[n] = combine(values[n], __shfl_xor_sync(0xFFFFFFFFu, values[n], 1 << step));
  }
  if constexpr (THREADS > WARP) {
    __shared__ float of_warp[N][THREADS / WARP];
    if (threadIdx.x % WARP == 0) UNROLLED(n, N) of_warp[n][threadIdx.x / WARP] = values[n];
    __syncthreads();  // Every warp has written.
    UNROLLED(n, N) {
      values[n] = of_warp[n][0];
      UNROLLED(warp, THREADS / WARP - 1) values[n] = combine(values[n], of_warp[n][warp + 1]);
    }
    __syncthreads();  // Every warp has read, so the next call may write.
  }
}

template <int THREADS, int N>
TURNOUT_INLINE void block_sums(float (&values)[N]) {
  reduce<THREADS>(values, [](float a, float b) { return a + b; });
}

template <int THREADS>
TURNOUT_INLINE float block_sum(float value) {
  float values[] = {value};
  block_sums<THREADS>(values);
  return values[0];
}

template <int THREADS>
TURNOUT_INLINE float block_max(float value) {
  float values[] = {value};
  reduce<THREADS>(values, [](float a, float b) { return fmaxf(a, b); });
  return values[0];
}

template <int THREADS>
TURNOUT_INLINE float block_peak(float value) {
  float values[] = {value};
  reduce<THREADS>(values, [](float a, float b) { return max_magnitude(a, b); });
  return values[0];
}
