// Cross-entropy of (tokens, WIDTH) logits, whose columns from `size` on are padding. A block takes one token.
//
// The gradient needs a second pass over the row. A thread reads KEPT packs in each round, and the two passes take the
// rounds in opposite orders. The second then starts with what is in registers, and goes on with what is in the cache.
#include "../common/rows.h"
#include "reduce.cuh"

// Finite, so that a thread that has seen only padding subtracts no infinity from another.
constexpr float LOWEST = -1e30f;

// VECTOR logits from `column` on, capped, with a value whose exponential is 0 in the padding.
template <bool CAPPED, int VECTOR>
TURNOUT_INLINE void unpack(auto pack, int column, int real, float cap, float (&values)[VECTOR]) {
  UNROLLED(i, VECTOR) values[i] = CAPPED ? soft_capped(pack[i], cap) : pack[i];
  if (column + VECTOR > real) UNROLLED(i, VECTOR) values[i] = column + i < real ? values[i] : 2 * LOWEST;
}

// What a token's gradient needs besides its logits.
struct Token {
  // The label's column, or -1 if it is not here.
  int target = -1;
  float weight, lse;

  TURNOUT_INLINE Token(Index index, Index size, const auto* labels, Index first_id, Index ignored,
                       const auto* given_lse, const auto* grad)
      : weight(load<1>(grad, 0)[0]), lse(load<1>(given_lse, index)[0]) {
    if constexpr (GIVEN(labels)) {
      const Index label = labels[index];
      if (label >= first_id && label < first_id + size) target = label - first_id;
      if (label == ignored) weight = 0.0f;
    }
  }

  template <bool CAPPED, int VECTOR>
  TURNOUT_INLINE void gradient(auto pack, int column, int real, float cap, float (&values)[VECTOR]) const {
    unpack<CAPPED>(pack, column, real, cap, values);
    float factors[VECTOR];
    UNROLLED(i, VECTOR) {
      factors[i] = CAPPED && column + i < real ? weight * soft_cap_slope(values[i], cap) : weight;
      values[i] = shifted_exp(values[i], lse);
    }
    if (unsigned(target - column) < VECTOR) UNROLLED(i, VECTOR) values[i] -= column + i == target;
    UNROLLED(i, VECTOR) values[i] *= factors[i];
  }
};

// Without `labels`, `result` gets each token's logsumexp rather than its loss. With `grad`, the logits become
// their gradient.
template <int THREADS, int WIDTH, int VECTOR, int KEPT, bool CAPPED>
TURNOUT_INLINE void cross_entropy(auto* logits, Index size, const auto* labels, Index first_id, Index ignored,
                                  const auto* given_lse, const auto* grad, float cap, float* result) {
  constexpr int STRIDE = THREADS * VECTOR, ROUNDS = (WIDTH + KEPT * STRIDE - 1) / (KEPT * STRIDE);
  const Index index = blockIdx.x;
  const int first = threadIdx.x * VECTOR, real = size;
  auto* row = logits + index * WIDTH;

  PACK_OF(logits, VECTOR) kept[KEPT];
  const auto each = [&](int round, auto visit) {
    UNROLLED(k, KEPT) if (const int column = first + (round * KEPT + k) * STRIDE; column < WIDTH) visit(k, column);
  };
  const auto read = [&](int round) { each(round, [&](int k, int column) { kept[k] = load<VECTOR>(row, column); }); };

  Token token(index, size, labels, first_id, ignored, given_lse, grad);
  float picked[1] = {};
  if (threadIdx.x == 0 && token.target >= 0) unpack<CAPPED>(load<1>(row, token.target), token.target, real, cap, picked);

  if constexpr (GIVEN(given_lse)) {
    if (GIVEN(grad)) read(0);
    __syncthreads();  // `picked` has been read, so its logit may be overwritten.
  } else {
    float most = LOWEST, sum = 0.0f;
#pragma unroll 1
    for (int round = ROUNDS - 1; round >= 0; --round) {
      read(round);
      each(round, [&](int k, int column) {
        float values[VECTOR];
        unpack<CAPPED>(kept[k], column, real, cap, values);
        const float before = most;
        UNROLLED(i, VECTOR) most = fmaxf(most, values[i]);
        sum *= shifted_exp(before, most);
        UNROLLED(i, VECTOR) sum += shifted_exp(values[i], most);
      });
    }
    const float highest = block_max<THREADS>(most);
    token.lse = highest + logf(block_sum<THREADS>(sum * shifted_exp(most, highest)));
  }
  if (threadIdx.x == 0) result[index] = !GIVEN(labels) ? token.lse : token.target >= 0 ? token.lse - picked[0] : 0.0f;

  if constexpr (GIVEN(grad)) {
#pragma unroll 1
    for (int round = 0; round < ROUNDS; ++round) {
      if (round > 0) read(round);
      each(round, [&](int k, int column) {
        float values[VECTOR];
        token.gradient<CAPPED>(kept[k], column, real, cap, values);
        store(row, column, values);
      });
    }
  }
}
