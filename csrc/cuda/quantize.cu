// Operands of 8-bit matmuls that no other kernel of ours produces, and the results of int8 ones.
#include "strip.cuh"
#include "tile.cuh"

// With scales that are known: the tensor's or, with PER_ROW, each row's.
template <int THREADS, int WIDTH, bool ALIGNED, bool PER_ROW>
TURNOUT_INLINE void quantize(const auto* x, Index rows, auto* values, auto* transposed, const float* scale, auto* peak,
                             const auto* factors) {
  const Tile<THREADS, WIDTH, ALIGNED> tile{rows};
  auto out = output(tile, values, transposed, peak);
  const auto by = tile.load(factors, 0);
  const float inverse = 1 / *scale;
  PACK_OF(x, WIDE) packs[TALL];
  tile.each([&](int r, Index row) { packs[r] = tile.load(x, row); },
            [&](int r, Index row) {
              float real[WIDE];
              UNROLLED(i, WIDE) real[i] = GIVEN(factors) ? packs[r][i] * by[i] : packs[r][i];
              out.put(r, row, real, PER_ROW && row < rows ? 1 / scale[row] : inverse);
            },
            out);
}

// To int8, with a block for each row. Its second pass finds the row in the cache.
template <int THREADS, int WIDTH, int VECTOR>
TURNOUT_INLINE void quantize_rows(const auto* x, int8* values, float* scale, const auto* factors) {
  const Index row = blockIdx.x;
  const auto pack_at = [=](int column) { return load<VECTOR>(x, row * WIDTH + column); };
  quantize_row<THREADS, WIDTH, VECTOR>(row, pack_at, values, scale, factors);
}

// out = sums * left_scale * right_scale + bias, plus `out` itself with ADD. The rows of `sums` are STRIDE apart.
template <int THREADS, int WIDTH, int VECTOR, int ROWS, int STRIDE, bool ADD>
TURNOUT_INLINE void dequantize(const int* sums, const float* left_scale, const auto* right_scale, const auto* bias,
                               Index rows, auto* out) {
  const Strip<THREADS, WIDTH, VECTOR, ROWS> strip;
  if (strip.column >= WIDTH) return;
  const auto scales = load<VECTOR>(right_scale, strip.column);
  const auto biases = load<VECTOR>(bias, strip.column);
  Pack<int, VECTOR> packs[ROWS];
  PACK_OF(out, VECTOR) earlier[ROWS];
  float of_row[ROWS];
  strip.each(
      rows,
      [&](int r, Index row) {
        packs[r] = load<VECTOR>(sums, row * STRIDE + strip.column);
        of_row[r] = left_scale[row];
        if (ADD) earlier[r] = load<VECTOR>(out, strip.at(row));
      },
      [&](int r, Index row) {
        float values[VECTOR];
        UNROLLED(i, VECTOR) {
          values[i] = packs[r][i] * of_row[r] * (GIVEN(right_scale) ? scales[i] : 1.0f) + biases[i];
          if (ADD) values[i] += earlier[r][i];
        }
        store(out, strip.at(row), values);
      });
}
