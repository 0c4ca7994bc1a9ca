// Between tokens and their rows in the experts' groups. A block takes a token, so its sums have a fixed order.
#include "reduce.cuh"

TURNOUT_INLINE float weight_of(const auto* weights, Index pair) {
  return GIVEN(weights) ? load<1>(weights, pair)[0] : 1.0f;
}

// Each of a token's rows is the token times its weight. `dots` gets the token's dot product with each row of `others`.
template <int THREADS, int WIDTH, int VECTOR, int ACTIVE>
TURNOUT_INLINE void spread(const auto* tokens, const Index* places, const auto* weights, const auto* others,
                           auto* rows, auto* dots) {
  const Index token = blockIdx.x;
  for (Index pair = token * ACTIVE; pair < (token + 1) * ACTIVE; ++pair) {
    const Index row = places[pair] * WIDTH;
    const float weight = weight_of(weights, pair);
    float dot = 0.0f;
    for (int column = threadIdx.x * VECTOR; column < WIDTH; column += THREADS * VECTOR) {
      const auto x = load<VECTOR>(tokens, token * WIDTH + column);
      const auto other = load<VECTOR>(others, row + column);
      float values[VECTOR];
      UNROLLED(i, VECTOR) values[i] = x[i] * weight, dot += x[i] * other[i];
      store(rows, row + column, values);
    }
    if constexpr (GIVEN(others)) {
      dot = block_sum<THREADS>(dot);
      if (threadIdx.x == 0) dots[pair] = dot;
    }
  }
}

template <int THREADS, int WIDTH, int VECTOR, int ACTIVE>
TURNOUT_INLINE void combine(const auto* rows, const Index* places, const auto* weights, auto* tokens) {
  const Index token = blockIdx.x;
  for (int column = threadIdx.x * VECTOR; column < WIDTH; column += THREADS * VECTOR) {
    float total[VECTOR] = {};
#pragma unroll 8
    for (int choice = 0; choice < ACTIVE; ++choice) {
      const Index pair = token * ACTIVE + choice;
      const auto row = load<VECTOR>(rows, places[pair] * WIDTH + column);
      const float weight = weight_of(weights, pair);
      UNROLLED(i, VECTOR) total[i] += row[i] * weight;
    }
    store(tokens, token * WIDTH + column, total);
  }
}
