// Bias and GELU, or SwiGLU. kernels/activation.py says what each argument means.
#include "../common/activation.h"

#include "runtime.h"

namespace {

// The forward pass has no gradients. The backward pass turns `grad` into that of `up`.
struct Activation {
  Floats up, gate, bias, hidden;
  Index rows, width, tanh;
  Floats grad, grad_gate, grad_bias;
};

template <class T, bool BACKWARD, Activated<Vec> FUNCTION(Vec), bool GATED>
void rows_of(const Activation& a, Index begin, Index end, float* bias_sums) {
  const T *up = a.up.as<T>(), *gate = a.gate.as<T>();
  T *hidden = a.hidden.as<T>(), *grad = a.grad.as<T>(), *grad_gate = a.grad_gate.as<T>();
  const Floats bias = a.bias;
  for (Index row = begin, width = a.width; row < end; ++row) {
    for_vectors(width, [&](Index i, int lanes) TURNOUT_LAMBDA {
      Index at = row * width + i;
      Vec x = bias ? load(up + at, lanes) + bias.load(i, lanes) : load(up + at, lanes);
      auto [value, slope] = FUNCTION(GATED ? load(gate + at, lanes) : x);
      store(hidden + at, GATED ? value * x : value, lanes);
      if (!BACKWARD) return;
      Vec outer = load(grad + at, lanes), inner = outer * (GATED ? value : slope);
      if (GATED) store(grad_gate + at, outer * x * slope, lanes);
      store(grad + at, inner, lanes);
      add_to(bias_sums + i, inner);
    });
  }
}

template <class T, bool BACKWARD>
auto variant(const Activation& a) {
  if (a.gate) return rows_of<T, BACKWARD, silu<Vec>, true>;
  return a.tanh ? rows_of<T, BACKWARD, gelu_tanh<Vec>, false> : rows_of<T, BACKWARD, gelu<Vec>, false>;
}

void activate(const Activation& a) {
  auto run = a.up.is_bf16() ? variant<BFloat16, false>(a) : variant<float, false>(a);
  parallel_rows(a.rows, a.width, [&](Index begin, Index end) { run(a, begin, end, nullptr); });
}

void activate_backward(const Activation& a) {
  auto run = a.up.is_bf16() ? variant<BFloat16, true>(a) : variant<float, true>(a);
  parallel_column_sums(a.rows, a.width, {a.grad_bias},
                       [&](Index begin, Index end, float** sums) { run(a, begin, end, sums[0]); });
}

}  // namespace

EXPORT(activate, Activation)
EXPORT(activate_backward, Activation)
