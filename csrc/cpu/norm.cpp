// Dropout, residual addition and LayerNorm or RMSNorm. kernels/norm.py says what each part means.
#include <cmath>

#include "../common/random.h"
#include "../common/rows.h"
#include "runtime.h"

namespace {

struct Dropout {
  const int64_t *keys, *positions, *site;
  Index rows_per_sample;
  double rate;
};

// Dropout along one row.
struct RowDropout {
  bool active;
  unsigned key = 0, threshold;
  float scale;

  RowDropout(const Dropout& d, Index row) : active(d.keys), threshold(d.rate * 0x1p32), scale(1 / (1 - d.rate)) {
    if (active) key = dropout_row_key(d.keys[row / d.rows_per_sample], *d.site, d.positions[row]);
  }
  TURNOUT_INLINE Vec operator()(Vec x, Index first) const {
    return active ? x * dropout_factor<Vec>(key, scatter(lane_numbers() + uint32_t(first)), threshold, scale) : x;
  }
};

struct AddNorm {
  Floats x, branch, gain, shift, stream, normed;
  float* stats;
  Dropout dropout;
  Index rows, width, rms;
  double eps;
};

// A few rows go through each pass together, so that one row's reductions do not hold up the next row.
constexpr Index TOGETHER = 4;

void add_norm(const AddNorm& arguments) {
  parallel_rows(arguments.rows, arguments.width, [&](Index begin, Index end) {
    static thread_local Scratch memory;
    const AddNorm a = arguments;
    const Index padded = round_up(a.width, LANES);
    const float share = 1.0f / a.width;
    float* kept = memory.take<float>(TOGETHER * padded);
    for (Index top = begin; top < end; top += TOGETHER) {
      Index count = std::min(TOGETHER, end - top);
      float mean[TOGETHER], inverse_std[TOGETHER];
      for (Index r = 0; r < count; ++r) {
        Index at = (top + r) * a.width;
        RowDropout drop(a.dropout, top + r);
        Vec total{};
        for_vectors(a.width, [&](Index i, int lanes) TURNOUT_LAMBDA {
          Vec value = a.x ? a.x.load(at + i, lanes) : Vec{};
          if (a.branch) {
            value += drop(a.branch.load(at + i, lanes), i);
            a.stream.store(at + i, value, lanes);
            value = a.stream.rounded(value);
          }
          store(kept + r * padded + i, value);
          total += value;
        });
        mean[r] = a.rms ? 0 : sum(total) * share;
      }
      if (!a.gain) continue;
      for (Index r = 0; r < count; ++r) {
        Vec squares{};
        for_vectors(a.width, [&](Index i, int lanes) TURNOUT_LAMBDA {
          Vec centred = first_lanes(load(kept + r * padded + i) - mean[r], lanes, 0);
          squares += centred * centred;
        });
        inverse_std[r] = 1 / std::sqrt(sum(squares) * share + float(a.eps));
        a.stats[2 * (top + r)] = mean[r], a.stats[2 * (top + r) + 1] = inverse_std[r];
      }
      for (Index r = 0; r < count; ++r) {
        for_vectors(a.width, [&](Index i, int lanes) TURNOUT_LAMBDA {
          Vec value = normalized(load(kept + r * padded + i), mean[r], inverse_std[r]) * a.gain.load(i, lanes);
          a.normed.store((top + r) * a.width + i, a.shift ? value + a.shift.load(i, lanes) : value, lanes);
        });
      }
    }
  });
}

struct AddNormBackward {
  Floats grad_stream, grad_normed, stream, gain;
  const float* stats;
  Floats grad_x, grad_branch, grad_gain, grad_shift;
  Dropout dropout;
  Index rows, width, rms;
};

void add_norm_backward(const AddNormBackward& arguments) {
  const Floats totals[] = {arguments.grad_gain, arguments.grad_shift};
  parallel_column_sums(arguments.rows, arguments.width, totals, [&](Index begin, Index end, float** sums) {
    static thread_local Scratch memory;
    const AddNormBackward a = arguments;
    const Index padded = round_up(a.width, LANES);
    const float share = 1.0f / a.width;
    float *gain_sums = sums[0], *shift_sums = sums[1];
    float *units = memory.take<float>(2 * TOGETHER * padded), *grads = units + TOGETHER * padded;
    for (Index top = begin; top < end; top += TOGETHER) {
      Index count = std::min(TOGETHER, end - top);
      float mean_grad[TOGETHER] = {}, mean_product[TOGETHER] = {};
      for (Index r = 0; r < count && a.gain; ++r) {
        Index at = (top + r) * a.width;
        float mean = a.stats[2 * (top + r)], inverse_std = a.stats[2 * (top + r) + 1];
        Vec total{}, products{};
        for_vectors(a.width, [&](Index i, int lanes) TURNOUT_LAMBDA {
          Vec unit = normalized(a.stream.load(at + i, lanes), mean, inverse_std);
          Vec outer = a.grad_normed.load(at + i, lanes), grad = outer * a.gain.load(i, lanes);
          add_to(gain_sums + i, outer * unit), add_to(shift_sums + i, outer);
          store(units + r * padded + i, unit), store(grads + r * padded + i, grad);
          total += grad, products += grad * unit;
        });
        mean_grad[r] = a.rms ? 0 : sum(total) * share, mean_product[r] = sum(products) * share;
      }
      for (Index r = 0; r < count; ++r) {
        Index at = (top + r) * a.width;
        RowDropout drop(a.dropout, top + r);
        float inverse_std = a.gain ? a.stats[2 * (top + r) + 1] : 0;
        for_vectors(a.width, [&](Index i, int lanes) TURNOUT_LAMBDA {
          Vec grad = a.grad_stream ? a.grad_stream.load(at + i, lanes) : Vec{};
          if (a.gain) {
            Index j = r * padded + i;
            grad += norm_input_grad(load(grads + j), load(units + j), mean_grad[r], mean_product[r], inverse_std);
          }
          if (a.grad_x) a.grad_x.store(at + i, grad, lanes);
          if (a.grad_branch) a.grad_branch.store(at + i, drop(grad, i), lanes);
        });
      }
    }
  });
}

}  // namespace

EXPORT(add_norm, AddNorm)
EXPORT(add_norm_backward, AddNormBackward)
