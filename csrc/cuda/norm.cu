// stream = x + dropout(branch), and normed = norm(stream) * gain + shift.
//
// A block works on one row at a time and holds it in registers, so each tensor is read or written once.
#include "../common/random.h"
#include "../common/rows.h"
#include "reduce.cuh"

// A thread's share of a row: PACKS packs of VECTOR features, THREADS packs apart.
template <int THREADS, int WIDTH, int VECTOR>
struct Share {
  static constexpr int PACKS = (WIDTH + THREADS * VECTOR - 1) / (THREADS * VECTOR);

  static TURNOUT_INLINE void each(auto visit) {
    UNROLLED(pack, PACKS) {
      const int column = (pack * THREADS + threadIdx.x) * VECTOR;
      if ((pack + 1) * THREADS * VECTOR <= WIDTH || column < WIDTH) visit(pack, column);
    }
  }
};

// From a feature to its dropout factor in this row. Each sample has `length` rows.
TURNOUT_INLINE auto row_dropout(const auto* keys, const auto* positions, const auto* site, Index length,
                                unsigned threshold, float scale, unsigned row) {
  if constexpr (GIVEN(keys)) {
    const unsigned key = dropout_row_key(keys[row / unsigned(length)], *site, positions[row]);
    return [=](unsigned feature) { return dropout_factor<float>(key, scatter(feature), threshold, scale); };
  } else {
    return [](unsigned) { return 1.0f; };
  }
}

// One block for each row. `centered` gets the row less its mean, and `stats` then describes that.
template <int THREADS, int WIDTH, int VECTOR, bool RMS>
TURNOUT_INLINE void add_norm(const auto* x, const auto* branch, const auto* keys, const auto* positions,
                             const auto* site, Index length, Index threshold, float scale, const auto* gain,
                             const auto* shift, float eps, auto* stream, auto* normed, auto* stats, auto* centered) {
  using Row = Share<THREADS, WIDTH, VECTOR>;
  const Index row = blockIdx.x, start = row * WIDTH;
  PACK_OF(x, VECTOR) xs[Row::PACKS];
  PACK_OF(branch, VECTOR) branches[Row::PACKS];
  Row::each([&](int pack, int column) {
    xs[pack] = load<VECTOR>(x, start + column);
    branches[pack] = load<VECTOR>(branch, start + column);
  });

  const auto factor = row_dropout(keys, positions, site, length, threshold, scale, row);
  float values[Row::PACKS][VECTOR], sum = 0.0f;
  Row::each([&](int pack, int column) {
    UNROLLED(i, VECTOR) values[pack][i] = xs[pack][i];
    if constexpr (GIVEN(branch)) {
      UNROLLED(i, VECTOR) values[pack][i] += branches[pack][i] * factor(column + i);
      // The backward pass reads the stream as it was stored, so that is what must be normed.
      const auto stored = store(stream, start + column, values[pack]);
      UNROLLED(i, VECTOR) values[pack][i] = stored[i];
    }
    UNROLLED(i, VECTOR) sum += values[pack][i];
  });

  if constexpr (GIVEN(gain)) {
    const float mean = RMS ? 0.0f : block_sum<THREADS>(sum) * (1.0f / WIDTH);
    float squares = 0.0f;
    Row::each([&](int pack, int column) {
      UNROLLED(i, VECTOR) {
        values[pack][i] -= mean;
        squares += values[pack][i] * values[pack][i];
      }
      store(centered, start + column, values[pack]);
    });
    const float inverse_std = rsqrtf(block_sum<THREADS>(squares) * (1.0f / WIDTH) + eps);
    if (threadIdx.x == 0) store<2>(stats, 2 * row, {GIVEN(centered) ? 0.0f : mean, inverse_std});
    Row::each([&](int pack, int column) {
      const auto gains = load<VECTOR>(gain, column);
      const auto shifts = load<VECTOR>(shift, column);
      UNROLLED(i, VECTOR) values[pack][i] = values[pack][i] * inverse_std * gains[i] + shifts[i];
      store(normed, start + column, values[pack]);
    });
  }
}

// Blocks take rows in turn. Each leaves a row in the two `parts`, its share of those parameters' gradients.
template <int THREADS, int WIDTH, int VECTOR, bool RMS>
TURNOUT_INLINE void add_norm_backward(const auto* grad_stream, const auto* grad_normed, const auto* stream,
                                      const auto* stats, const auto* keys, const auto* positions, const auto* site,
                                      Index length, Index threshold, float scale, const auto* gain, Index rows,
                                      auto* grad_x, auto* grad_branch, auto* gain_parts, auto* shift_parts) {
  using Row = Share<THREADS, WIDTH, VECTOR>;
  // The stream's own gradient is needed last. The widest rows have no registers in which it could wait.
  constexpr bool READ_AHEAD = Row::PACKS * VECTOR <= 16;
  float for_gain[Row::PACKS][VECTOR] = {}, for_shift[Row::PACKS][VECTOR] = {};

  for (Index row = blockIdx.x; row < rows; row += gridDim.x) {
    const Index start = row * WIDTH;
    PACK_OF(grad_stream, VECTOR) passing[Row::PACKS];
    PACK_OF(grad_normed, VECTOR) grads[Row::PACKS];
    PACK_OF(stream, VECTOR) inputs[Row::PACKS];
    Row::each([&](int pack, int column) {
      grads[pack] = load<VECTOR>(grad_normed, start + column);
      inputs[pack] = load<VECTOR>(stream, start + column);
      if (READ_AHEAD) passing[pack] = load<VECTOR>(grad_stream, start + column);
    });
    const auto row_stats = load<2>(stats, 2 * row);
    const float mean = RMS ? 0.0f : row_stats[0], inverse_std = row_stats[1];
    const auto factor = row_dropout(keys, positions, site, length, threshold, scale, row);

    float sums[2] = {};
    if constexpr (GIVEN(gain)) {
      Row::each([&](int pack, int column) {
        const auto gains = load<VECTOR>(gain, column);
        UNROLLED(i, VECTOR) {
          const float grad = grads[pack][i], unit = normalized(inputs[pack][i], mean, inverse_std);
          for_gain[pack][i] += grad * unit;
          for_shift[pack][i] += grad;
          sums[0] += grad * gains[i];
          sums[1] += grad * gains[i] * unit;
        }
      });
      block_sums<THREADS>(sums);
    }
    const float mean_grad = RMS ? 0.0f : sums[0] * (1.0f / WIDTH), mean_product = sums[1] * (1.0f / WIDTH);

    Row::each([&](int pack, int column) {
      const auto gains = load<VECTOR>(gain, column);
      if (!READ_AHEAD) passing[pack] = load<VECTOR>(grad_stream, start + column);
      float total[VECTOR];
      UNROLLED(i, VECTOR) {
        total[i] = passing[pack][i];
        if constexpr (GIVEN(gain)) {
          const float unit = normalized(inputs[pack][i], mean, inverse_std);
          total[i] += norm_input_grad(grads[pack][i] * gains[i], unit, mean_grad, mean_product, inverse_std);
        }
      }
      store(grad_x, start + column, total);
      UNROLLED(i, VECTOR) total[i] *= factor(column + i);
      store(grad_branch, start + column, total);
    });
  }

  Row::each([&](int pack, int column) {
    const Index at = Index(blockIdx.x) * WIDTH + column;
    store(gain_parts, at, for_gain[pack]);
    store(shift_parts, at, for_shift[pack]);
  });
}
