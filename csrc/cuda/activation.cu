// An activation of up + bias, or one of the gate times up + bias.
#include "../common/activation.h"
#include "strip.cuh"
#include "tile.cuh"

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

// What `activate` without a bias would store, from N inputs.
template <int KIND, class T, int N>
TURNOUT_INLINE Pack<T, N> activated_pack(Pack<T, N> ups, auto gates) {
  float values[N];
  UNROLLED(i, N) values[i] = hidden_unit<KIND>(ups[i], gates[i]).value;
  return packed<T>(values);
}

template <int THREADS, int WIDTH, int VECTOR, int KIND>
TURNOUT_INLINE void activate_int8(const auto* up, const auto* gate, int8* values, float* scale, const auto* factors) {
  const Index row = blockIdx.x;
  const auto pack_at = [=](int column) {
    return activated_pack<KIND>(load<VECTOR>(up, row * WIDTH + column), load<VECTOR>(gate, row * WIDTH + column));
  };
  quantize_row<THREADS, WIDTH, VECTOR>(row, pack_at, values, scale, factors);
}

template <int THREADS, int WIDTH, bool ALIGNED, int KIND>
TURNOUT_INLINE void activate_fp8(const auto* up, const auto* gate, Index rows, auto* values, auto* transposed,
                                 const float* scale, auto* peak) {
  const Tile<THREADS, WIDTH, ALIGNED> tile{rows};
  auto out = output(tile, values, transposed, peak);
  const float inverse = 1 / *scale;
  PACK_OF(up, WIDE) ups[TALL];
  PACK_OF(gate, WIDE) gates[TALL];
  tile.each([&](int r, Index row) { ups[r] = tile.load(up, row), gates[r] = tile.load(gate, row); },
            [&](int r, Index row) { out.put(r, row, activated_pack<KIND>(ups[r], gates[r]), inverse); }, out);
}

// The wide gradients are optional, and `grad_up` may be `grad`.
template <int THREADS, int WIDTH, bool ALIGNED, int KIND>
TURNOUT_INLINE void activate_backward_fp8(const auto* grad, const auto* up, const auto* gate, Index rows, auto* grad_up,
                                          auto* grad_gate, auto* up_values, auto* up_transposed,
                                          const float* up_scale, auto* up_peak, auto* gate_values,
                                          auto* gate_transposed, const auto* gate_scale, auto* gate_peak) {
  const Tile<THREADS, WIDTH, ALIGNED> tile{rows};
  auto to_up = output<0>(tile, up_values, up_transposed, up_peak);
  auto to_gate = output<1>(tile, gate_values, gate_transposed, gate_peak);
  const float up_inverse = 1 / *up_scale, gate_inverse = 1 / load<1>(gate_scale, 0)[0];
  PACK_OF(up, WIDE) grads[TALL], ups[TALL];
  PACK_OF(gate, WIDE) gates[TALL];
  tile.each(
      [&](int r, Index row) {
        grads[r] = tile.load(grad, row), ups[r] = tile.load(up, row), gates[r] = tile.load(gate, row);
      },
      [&](int r, Index row) {
        float for_up[WIDE], for_gate[WIDE];
        UNROLLED(i, WIDE) {
          const Hidden unit = hidden_unit<KIND>(ups[r][i], gates[r][i]);
          for_up[i] = grads[r][i] * unit.by_up;
          for_gate[i] = grads[r][i] * unit.by_gate;
        }
        const auto of_up = rounded_like(up, for_up), of_gate = rounded_like(up, for_gate);
        tile.store(grad_up, row, of_up), tile.store(grad_gate, row, of_gate);
        to_up.put(r, row, of_up, up_inverse), to_gate.put(r, row, of_gate, gate_inverse);
      },
      to_up, to_gate);
}
