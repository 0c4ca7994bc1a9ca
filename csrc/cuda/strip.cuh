// A way through a (rows, WIDTH) tensor in which each thread keeps to one pack of columns, so that it reads a
// bias once and sums that bias's gradient in registers.
#pragma once
#include "pack.cuh"

template <int THREADS, int WIDTH, int VECTOR, int ROWS>
struct Strip {
  static constexpr int TILES = (WIDTH + THREADS * VECTOR - 1) / (THREADS * VECTOR);
  // This may be past the last column, and the thread then has nothing to do.
  const int column = (blockIdx.x % TILES * THREADS + threadIdx.x) * VECTOR;
  // The blocks of a group span the width, and groups take turns down the rows.
  const Index group = blockIdx.x / TILES, groups = gridDim.x / TILES;

  // ROWS rows are read before any is computed, to keep the memory busy. Both functions get (r, row), with r < ROWS.
  TURNOUT_INLINE void each(Index rows, auto read, auto compute) const {
    for (Index first = group * ROWS; first < rows; first += groups * ROWS) {
      UNROLLED(r, ROWS) if (first + r < rows) read(r, first + r);
      UNROLLED(r, ROWS) if (first + r < rows) compute(r, first + r);
    }
  }

  TURNOUT_INLINE Index at(Index row) const { return row * WIDTH + column; }
};
