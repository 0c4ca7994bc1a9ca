// Activations. Each is given with its derivative, which a forward pass leaves unused.
#pragma once
#include "device.h"

// In the order of KINDS in kernels/activation.py.
enum ActivationKind { GELU, GELU_TANH, SWIGLU, RELU2, GEGLU };

template <int KIND>
constexpr bool GATED = KIND == SWIGLU || KIND == GEGLU;

template <class V>
struct Activated {
  V value, slope;
};

template <class V>
TURNOUT_INLINE V sigmoid(V x) {
  return reciprocal(1.0f + power_of_two(x * -LOG2_E));
}

// The normal tail is formula 7.1.26 of Abramowitz and Stegun, within 1e-7, and shares its exponential with the density.
template <class V>
TURNOUT_INLINE Activated<V> gelu(V x) {
  V bell = power_of_two(x * x * (-0.5f * LOG2_E));
  V t = reciprocal(1.0f + 0.23164189f * magnitude(x));
  V tail = bell * t * (0.127414796f + t * (-0.142248368f + t * (0.71070687f + t * (-0.72657601f + t * 0.53070271f))));
  V gate = x > 0.0f ? 1.0f - tail : tail;
  return {x * gate, gate + x * bell * 0.39894228f};
}

// (1 + tanh(u)) / 2 is sigmoid(2u).
template <class V>
TURNOUT_INLINE Activated<V> gelu_tanh(V x) {
  constexpr float linear = 1.5957691216f, cubic = 0.044715f * linear;
  V gate = sigmoid(x * (linear + cubic * x * x));
  return {x * gate, gate + x * gate * (1.0f - gate) * (linear + 3.0f * cubic * x * x)};
}

template <class V>
TURNOUT_INLINE Activated<V> silu(V x) {
  V gate = sigmoid(x);
  return {x * gate, gate + x * gate * (1.0f - gate)};
}

template <class V>
TURNOUT_INLINE Activated<V> relu2(V x) {
  V positive = x < 0.0f ? V{} : x;  // NaN passes.
  return {positive * positive, 2.0f * positive};
}

template <int KIND, class V>
TURNOUT_INLINE Activated<V> activated(V x) {
  return KIND == GELU ? gelu(x) : KIND == SWIGLU ? silu(x) : KIND == RELU2 ? relu2(x) : gelu_tanh(x);
}
