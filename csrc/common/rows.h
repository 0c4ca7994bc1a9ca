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

// Turns a pair of features in place. The gradient turns back, with `-sine`.
template <class V>
TURNOUT_INLINE void rotate(V& first, V& second, V cosine, V sine) {
  V turned = first * cosine - second * sine;
  second = second * cosine + first * sine;
  first = turned;
}

// exp(logit - shift): a softmax probability when `shift` is the row's logsumexp.
template <class V>
TURNOUT_INLINE V shifted_exp(V logit, float shift) {
  return power_of_two((logit - shift) * LOG2_E);
}
