// gelu(up + bias), or with a gate silu(gate) * (up + bias).
//
// A thread keeps to one pack of columns, so that it reads the bias once and sums its gradient in registers.
// It reads ROWS rows before it computes any, to keep the memory busy.
#include "../common/activation.h"
#include "pack.cuh"

template <int THREADS, int WIDTH, int VECTOR, int ROWS>
struct Strip {
  static constexpr int TILES = (WIDTH + THREADS * VECTOR - 1) / (THREADS * VECTOR);
  const int column = (blockIdx.x % TILES * THREADS + threadIdx.x) * VECTOR;
  // The blocks of a group span the width, and groups take turns down the rows.
  const Index group = blockIdx.x / TILES, groups = gridDim.x / TILES;

  TURNOUT_INLINE void each(Index rows, auto read, auto compute) const {
    for (Index first = group * ROWS; first < rows; first += groups * ROWS) {
      UNROLLED(r, ROWS) if (first + r < rows) read(r, (first + r) * WIDTH + column);
      UNROLLED(r, ROWS) if (first + r < rows) compute(r, (first + r) * WIDTH + column);
    }
  }
};

struct Hidden {
  float value, by_up, by_gate;
};

template <bool GATED, bool TANH>
TURNOUT_INLINE Hidden hidden_unit(float up, float gate) {
  const Activated<float> curve = GATED ? silu(gate) : TANH ? gelu_tanh(up) : gelu(up);
  if constexpr (GATED) return {curve.value * up, curve.value, curve.slope * up};
  else return {curve.value, curve.slope, 0.0f};
}

template <int THREADS, int WIDTH, int VECTOR, int ROWS, bool TANH>
TURNOUT_INLINE void activate(const auto* up, const auto* gate, const auto* bias, Index rows, auto* hidden) {
  const Strip<THREADS, WIDTH, VECTOR, ROWS> strip;
  if (strip.column >= WIDTH) return;
  const auto biases = load<VECTOR>(bias, strip.column);
  PACK_OF(up, VECTOR) ups[ROWS];
  PACK_OF(gate, VECTOR) gates[ROWS];
  strip.each(
      rows,
      [&](int r, Index at) {
        ups[r] = load<VECTOR>(up, at);
        gates[r] = load<VECTOR>(gate, at);
      },
      [&](int r, Index at) {
        float values[VECTOR];
        UNROLLED(i, VECTOR) values[i] = hidden_unit<GIVEN(gate), TANH>(ups[r][i] + biases[i], gates[r][i]).value;
        store(hidden, at, values);
      });
}

// `grad` becomes the gradient of `up`. Each group of blocks leaves a row in `bias_parts`.
template <int THREADS, int WIDTH, int VECTOR, int ROWS, bool TANH>
TURNOUT_INLINE void activate_backward(auto* grad, const auto* up, const auto* gate, const auto* bias, Index rows,
                                      auto* hidden, auto* grad_gate, auto* bias_parts) {
  const Strip<THREADS, WIDTH, VECTOR, ROWS> strip;
  if (strip.column >= WIDTH) return;
  const auto biases = load<VECTOR>(bias, strip.column);
  PACK_OF(up, VECTOR) grads[ROWS], ups[ROWS];
  PACK_OF(gate, VECTOR) gates[ROWS];
  float for_bias[VECTOR] = {};
  strip.each(
      rows,
      [&](int r, Index at) {
        grads[r] = load<VECTOR>(grad, at);
        ups[r] = load<VECTOR>(up, at);
        gates[r] = load<VECTOR>(gate, at);
      },
      [&](int r, Index at) {
        float values[VECTOR], for_up[VECTOR], for_gate[VECTOR];
        UNROLLED(i, VECTOR) {
          const Hidden unit = hidden_unit<GIVEN(gate), TANH>(ups[r][i] + biases[i], gates[r][i]);
          values[i] = unit.value;
          for_up[i] = grads[r][i] * unit.by_up;
          for_gate[i] = grads[r][i] * unit.by_gate;
          for_bias[i] += for_up[i];
        }
        store(hidden, at, values);
        store(grad, at, for_up);
        store(grad_gate, at, for_gate);
      });
  store(bias_parts, strip.group * WIDTH + strip.column, for_bias);
}
