// A bias and an activation. kernels/activation.py says what each argument means.
#include "../common/activation.h"

#include <array>

#include "runtime.h"

namespace {

// The forward pass has no gradients. In the backward pass `hidden` is optional, and `grad_up` may be `grad`.
struct Activation {
  Floats up, gate, bias, hidden;
  Index rows, width, kind;
  Floats grad, grad_up, grad_gate, grad_bias;
};

template <class T, bool BACKWARD, int KIND>
void rows_of(const Activation& a, Index begin, Index end, float* bias_sums) {
  const T *up = a.up.as<T>(), *gate = a.gate.as<T>(), *grad = a.grad.as<T>();
  T *hidden = a.hidden.as<T>(), *grad_up = a.grad_up.as<T>(), *grad_gate = a.grad_gate.as<T>();
  const Floats bias = a.bias;
  for (Index row = begin, width = a.width; row < end; ++row) {
    for_vectors(width, [&](Index i, int lanes) TURNOUT_LAMBDA {
      Index at = row * width + i;
      Vec x = bias ? load(up + at, lanes) + bias.load(i, lanes) : load(up + at, lanes);
      auto [value, slope] = activated<KIND>(GATED<KIND> ? load(gate + at, lanes) : x);
      if (hidden) store(hidden + at, GATED<KIND> ? value * x : value, lanes);
      if (!BACKWARD) return;
      Vec outer = load(grad + at, lanes), inner = outer * (GATED<KIND> ? value : slope);
      if (GATED<KIND>) store(grad_gate + at, outer * x * slope, lanes);
      store(grad_up + at, inner, lanes);
      add_to(bias_sums + i, inner);
    });
  }
}

template <class T, bool BACKWARD>
auto variant(const Activation& a) {
  constexpr std::array variants{rows_of<T, BACKWARD, GELU>, rows_of<T, BACKWARD, GELU_TANH>,
                                rows_of<T, BACKWARD, SWIGLU>, rows_of<T, BACKWARD, RELU2>,
                                rows_of<T, BACKWARD, GEGLU>};
  return variants[a.kind];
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
