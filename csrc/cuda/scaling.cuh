// Scaling real values into 8 bits. fp8 has one scale for the tensor, and int8 one for each row.
#pragma once
#include "reduce.cuh"

template <class Pointer>
constexpr bool has_row_scales = false;
template <>
constexpr bool has_row_scales<int8*> = true;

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

// A block quantizes a row. `each(visit)` calls `visit(column, pack)` for each of this thread's packs of VECTOR.
// With int8 it is called twice, since the row's scale is found first. Returns this thread's largest magnitude.
template <int THREADS, int WIDTH, int VECTOR>
TURNOUT_INLINE float quantize_row(Index row, auto each, auto* values, auto* scale, const auto* factors) {
  float most = 0.0f;
  if constexpr (GIVEN(values)) {
    const auto pass = [&](float inverse, auto* target) {
      each([&](int column, auto pack) {
        const auto by = load<VECTOR>(factors, column);
        float real[VECTOR];
        UNROLLED(i, VECTOR) real[i] = GIVEN(factors) ? pack[i] * by[i] : pack[i];
        rescale(real, inverse, most);
        store(target, row * WIDTH + column, real);
      });
    };
    if constexpr (has_row_scales<decltype(values)>) {
      pass(1.0f, NONE);
      const float own = max_magnitude(block_peak<THREADS>(most), 1e-30f) * (1 / 127.0f);
      if (threadIdx.x == 0) scale[row] = own;
      pass(1 / own, values);
    } else {
      pass(1 / *scale, values);
    }
  }
  return most;
}

// The `each` for a row that is not in registers, from a function that gives the pack at a column.
template <int THREADS, int WIDTH, int VECTOR>
TURNOUT_INLINE auto along_row(auto pack_at) {
  return [=](auto visit) {
#pragma unroll 4
    for (int column = threadIdx.x * VECTOR; column < WIDTH; column += THREADS * VECTOR) visit(column, pack_at(column));
  };
}
