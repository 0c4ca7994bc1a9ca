// Scaling real values into 8 bits. fp8 has one scale for the tensor, and int8 one for each row.
#pragma once
#include "reduce.cuh"

// Scales N values in place, and raises `most` to the largest magnitude that they had.
template <int N>
TURNOUT_INLINE void rescale(float (&values)[N], float inverse, float& most) {
  UNROLLED(i, N) {
    most = max_magnitude(most, values[i]);
    values[i] *= inverse;
  }
}

// All threads of the block must call it. As integers, magnitudes keep their order and NaN is above them all.
template <int THREADS>
TURNOUT_INLINE void raise_peak(auto* peak, float most) {
  if constexpr (GIVEN(peak)) {
    most = block_peak<THREADS>(most);
    if (threadIdx.x == 0) atomicMax(reinterpret_cast<unsigned*>(peak), __float_as_uint(most) & 0x7FFFFFFFu);
  }
}

// A block quantizes a row to int8, in two passes. `pack_at(column)` gives VECTOR of its values.
template <int THREADS, int WIDTH, int VECTOR>
TURNOUT_INLINE void quantize_row(Index row, auto pack_at, int8* values, float* scale, const auto* factors) {
  float most = 0.0f;
  const auto pass = [&](float inverse, auto* target) {
#pragma unroll 4
    for (int column = threadIdx.x * VECTOR; column < WIDTH; column += THREADS * VECTOR) {
      const auto pack = pack_at(column);
      const auto by = load<VECTOR>(factors, column);
      float real[VECTOR];
      UNROLLED(i, VECTOR) real[i] = GIVEN(factors) ? pack[i] * by[i] : pack[i];
      rescale(real, inverse, most);
      store(target, row * WIDTH + column, real);
    }
  };
  pass(1.0f, NONE);
  const float own = max_magnitude(block_peak<THREADS>(most), 1e-30f) * (1 / 127.0f);
  if (threadIdx.x == 0) scale[row] = own;
  pass(1 / own, values);
}
