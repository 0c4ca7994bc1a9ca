// The second half of a parameter's gradient. A backward kernel's blocks each leave the sum over their own rows,
// and these parts are added here in a fixed order, which atomics would not keep.
#include "reduce.cuh"

// `parts` is (totals, count, WIDTH). A block sums WARP columns of one total, and each of its warps some of the parts.
template <int THREADS, int WIDTH>
TURNOUT_INLINE void sum_columns(const float* parts, Index count, auto*... totals) {
  constexpr int TILES = (WIDTH + WARP - 1) / WARP, WARPS = THREADS / WARP;
  __shared__ float of_warp[WARPS][WARP];
  const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
  const int total = blockIdx.x / TILES, column = blockIdx.x % TILES * WARP + lane;

  float sum = 0.0f;
  if (column < WIDTH) {
#pragma unroll 8
    for (Index part = warp; part < count; part += WARPS) sum += parts[(total * count + part) * WIDTH + column];
  }
  of_warp[warp][lane] = sum;
  __syncthreads();
  if (warp > 0 || column >= WIDTH) return;
  UNROLLED(other, WARPS - 1) sum += of_warp[other + 1][lane];
  int next = 0;
  ((next++ == total ? store(totals, column, sum) : void()), ...);
}
