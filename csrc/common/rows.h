// One element's part in the operations that work along a row: norms, rotary positions and cross-entropy.
#pragma once
#include "device.h"

// RMSNorm is LayerNorm with `mean` and `mean_grad` held at zero.
template <class V>
TURNOUT_INLINE V normalized(V x, float mean, float inverse_std) {
  return (x - mean) * inverse_std;
}

// The gradient of a norm's input. `grad` is that of `unit`, the normalized value, and the two means are the
// row's, of `grad` and of `grad * unit`.
template <class V>
TURNOUT_INLINE V norm_input_grad(V grad, V unit, float mean_grad, float mean_product, float inverse_std) {
  return (grad - mean_grad - unit * mean_product) * inverse_std;
}

// Rotates a pair of features in place. The gradient is rotated back, with `-sine`.
template <class V>
TURNOUT_INLINE void rotate(V& first, V& second, V cosine, V sine) {
  V rotated = first * cosine - second * sine;
  second = second * cosine + first * sine;
  first = rotated;
}

// exp(logit - shift): a softmax probability when `shift` is the row's logsumexp.
template <class V>
TURNOUT_INLINE V shifted_exp(V logit, float shift) {
  return power_of_two((logit - shift) * LOG2_E);
}

// cap * tanh(logit / cap), which bounds a logit softly.
template <class V>
TURNOUT_INLINE V soft_capped(V logit, float cap) {
  return cap - 2.0f * cap * reciprocal(1.0f + power_of_two(logit * (2.0f * LOG2_E / cap)));
}

// Its derivative, from its value.
template <class V>
TURNOUT_INLINE V soft_cap_slope(V capped, float cap) {
  return 1.0f - capped * capped * (1.0f / (cap * cap));
}
