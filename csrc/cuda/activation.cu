// An activation of up + bias, or one of the gate times up + bias.
#include "../common/activation.h"
#include "strip.cuh"

struct Hidden {
  float value, by_up, by_gate;
};

template <int KIND>
TURNOUT_INLINE Hidden hidden_unit(float up, float gate) {
  const Activated<float> curve = activated<KIND>(GATED<KIND> ? gate : up);
  if constexpr (GATED<KIND>) return {curve.value * up, curve.value, curve.slope * up};
  else return {curve.value, curve.slope, 0.0f};
}

template <int THREADS, int WIDTH, int VECTOR, int ROWS, int KIND>
TURNOUT_INLINE void activate(const auto* up, const auto* gate, const auto* bias, Index rows, auto* hidden) {
  const Strip<THREADS, WIDTH, VECTOR, ROWS> strip;
  if (strip.column >= WIDTH) return;
  const auto biases = load<VECTOR>(bias, strip.column);
  PACK_OF(up, VECTOR) ups[ROWS];
  PACK_OF(gate, VECTOR) gates[ROWS];
  strip.each(
      rows,
      [&](int r, Index row) {
        ups[r] = load<VECTOR>(up, strip.at(row));
        gates[r] = load<VECTOR>(gate, strip.at(row));
      },
      [&](int r, Index row) {
        float values[VECTOR];
        UNROLLED(i, VECTOR) values[i] = hidden_unit<KIND>(ups[r][i] + biases[i], gates[r][i]).value;
        store(hidden, strip.at(row), values);
      });
}

// `hidden` is optional, and `grad_up` may be `grad`. Each group of blocks leaves a row in `bias_parts`.
template <int THREADS, int WIDTH, int VECTOR, int ROWS, int KIND>
TURNOUT_INLINE void activate_backward(const auto* grad, const auto* up, const auto* gate, const auto* bias,
                                      Index rows, auto* hidden, auto* grad_up, auto* grad_gate, auto* bias_parts) {
  const Strip<THREADS, WIDTH, VECTOR, ROWS> strip;
  if (strip.column >= WIDTH) return;
  const auto biases = load<VECTOR>(bias, strip.column);
  PACK_OF(up, VECTOR) grads[ROWS], ups[ROWS];
  PACK_OF(gate, VECTOR) gates[ROWS];
  float for_bias[VECTOR] = {};
  strip.each(
      rows,
      [&](int r, Index row) {
        grads[r] = load<VECTOR>(grad, strip.at(row));
        ups[r] = load<VECTOR>(up, strip.at(row));
        gates[r] = load<VECTOR>(gate, strip.at(row));
      },
      [&](int r, Index row) {
        float values[VECTOR], for_up[VECTOR], for_gate[VECTOR];
        UNROLLED(i, VECTOR) {
          const Hidden unit = hidden_unit<KIND>(ups[r][i] + biases[i], gates[r][i]);
          values[i] = unit.value;
          for_up[i] = grads[r][i] * unit.by_up;
          for_gate[i] = grads[r][i] * unit.by_gate;
          for_bias[i] += for_up[i];
        }
        store(hidden, strip.at(row), values);
        store(grad_up, strip.at(row), for_up);
        store(grad_gate, strip.at(row), for_gate);
      });
  store(bias_parts, strip.at(strip.group), for_bias);
}
