// Cross-entropy of (tokens, WIDTH) logits, whose columns from `size` on are padding. A block takes one token.
//
// The gradient needs a second pass over the row. A thread keeps its first KEPT packs in registers for that, and reads
// the others again in reverse, since the latest are the likeliest to be in the cache.
#include "../common/rows.h"
#include "reduce.cuh"

// Finite, so that a thread that has seen only padding subtracts no infinity from another.
constexpr float LOWEST = -1e30f;

// Without `labels`, `result` gets each token's logsumexp rather than its loss. With `grad`, the logits become
// their gradient.
template <int THREADS, int WIDTH, int VECTOR, int KEPT, bool CAPPED>
TURNOUT_INLINE void cross_entropy(auto* logits, Index size, const auto* labels, Index first_id, Index ignored,
                                  const auto* given_lse, const auto* grad, float cap, float* result) {
  constexpr int STRIDE = THREADS * VECTOR;
  const Index token = blockIdx.x;
  const int first = threadIdx.x * VECTOR, real = size;
  auto* row = logits + token * WIDTH;

  PACK_OF(logits, VECTOR) kept[KEPT];
  UNROLLED(k, KEPT) if (first + k * STRIDE < WIDTH) kept[k] = load<VECTOR>(row, first + k * STRIDE);
  const auto each = [&](bool reversed, auto visit) {
    constexpr int PACKS = (WIDTH + STRIDE - 1) / STRIDE;
#pragma unroll 4
    for (int k = KEPT; k < PACKS - 1; ++k) {
      const int column = first + (reversed ? PACKS - 2 + KEPT - k : k) * STRIDE;
      visit(load<VECTOR>(row, column), column);
    }
    if (const int last = first + (PACKS - 1) * STRIDE; PACKS > KEPT && last < WIDTH) {
      visit(load<VECTOR>(row, last), last);
    }
    UNROLLED(k, KEPT) if (first + k * STRIDE < WIDTH) visit(kept[k], first + k * STRIDE);
  };
  const auto logit = [&](float stored) { return CAPPED ? soft_capped(stored, cap) : stored; };
  const auto unpack = [&](auto pack, int column, float (&values)[VECTOR]) {
    UNROLLED(i, VECTOR) values[i] = logit(pack[i]);
    if (column + VECTOR > real) UNROLLED(i, VECTOR) values[i] = column + i < real ? values[i] : 2 * LOWEST;
  };

  int target = -1;
  float weight = load<1>(grad, 0)[0];
  if constexpr (GIVEN(labels)) {
    const Index label = labels[token];
    if (label >= first_id && label < first_id + size) target = label - first_id;
    if (label == ignored) weight = 0.0f;
  }
  const float picked = threadIdx.x == 0 && target >= 0 ? logit(load<1>(row, target)[0]) : 0.0f;

  float lse = load<1>(given_lse, token)[0];
  if constexpr (GIVEN(given_lse)) {
    __syncthreads();  // `picked` has been read, so its logit may be overwritten.
  } else {
    float most = LOWEST, sum = 0.0f;
    each(false, [&](auto pack, int column) {
      float values[VECTOR];
      unpack(pack, column, values);
      const float before = most;
      UNROLLED(i, VECTOR) most = fmaxf(most, values[i]);
      sum *= shifted_exp(before, most);
      UNROLLED(i, VECTOR) sum += shifted_exp(values[i], most);
    });
    const float highest = block_max<THREADS>(most);
    lse = highest + logf(block_sum<THREADS>(sum * shifted_exp(most, highest)));
  }
  if (threadIdx.x == 0) result[token] = !GIVEN(labels) ? lse : target >= 0 ? lse - picked : 0.0f;

  if constexpr (GIVEN(grad)) {
    each(true, [&](auto pack, int column) {
      float values[VECTOR];
      unpack(pack, column, values);
      float factors[VECTOR];
      UNROLLED(i, VECTOR) {
        factors[i] = CAPPED && column + i < real ? weight * soft_cap_slope(values[i], cap) : weight;
        values[i] = shifted_exp(values[i], lse);
      }
      if (unsigned(target - column) < VECTOR) UNROLLED(i, VECTOR) values[i] -= column + i == target;
      UNROLLED(i, VECTOR) values[i] *= factors[i];
      store(row, column, values);
    });
  }
}
