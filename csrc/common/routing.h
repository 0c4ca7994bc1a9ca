// One token's way from its router's logits to its experts, and back. `Kernels.route` is the definition.
#pragma once
#include "activation.h"

template <class Index>
struct Router {
  Index experts, active, by_sigmoid, renormalize;

  // `bias` may be null. Whatever the logits are, the chosen experts exist and differ.
  TURNOUT_INLINE void forward(const float* logits, const float* bias, Index* chosen, float* weights, float* shares,
                              float* lse) const {
    constexpr float TINY = 1e-20f;
    float most = logits[0], raised = 0.0f, total = 0.0f, picked = 0.0f;
    for (Index e = 1; e < experts; ++e) most = logits[e] > most ? logits[e] : most;
    for (Index e = 0; e < experts; ++e) {
      const float power = exponential(logits[e] - most);
      raised += power, total += shares[e] = by_sigmoid ? sigmoid(logits[e]) : power;
    }
    *lse = most + logf(raised);
    const float to_share = 1.0f / (total + TINY), to_score = by_sigmoid ? 1.0f : to_share;
    // An insertion sort, during which `weights` holds the merits of the best so far.
    for (Index e = 0; e < experts; ++e) {
      const float merit = shares[e] * to_score + (bias ? bias[e] : 0.0f);
      if (e >= active && !(merit > weights[active - 1])) continue;
      Index at = e < active ? e : active - 1;
      for (; at > 0 && merit > weights[at - 1]; --at) weights[at] = weights[at - 1], chosen[at] = chosen[at - 1];
      weights[at] = merit, chosen[at] = e;
    }
    for (Index j = 0; j < active; ++j) picked += weights[j] = shares[chosen[j]] * to_score;
    for (Index j = 0; j < active && renormalize; ++j) weights[j] /= picked + TINY;
    for (Index e = 0; e < experts; ++e) shares[e] *= to_share;
  }

  // Each gradient first becomes one of the scores' logarithms, whose slope by a logit is simple for both scorings.
  TURNOUT_INLINE void backward(const float* logits, const Index* chosen, const float* weights, const float* shares,
                               float lse, const float* grad_weights, const float* grad_shares, float grad_lse,
                               float* grad) const {
    float of_weights = 0.0f, of_shares = 0.0f;
    for (Index j = 0; j < active; ++j) of_weights += grad_weights[j] * weights[j];
    for (Index e = 0; e < experts; ++e) of_shares += grad_shares[e] * shares[e];
    // Raising one logit lowers every softmax score, unless renormalizing undoes that.
    const float common = of_shares + (by_sigmoid || renormalize ? 0.0f : of_weights);
    for (Index e = 0; e < experts; ++e) grad[e] = shares[e] * (grad_shares[e] - common);
    for (Index j = 0; j < active; ++j) grad[chosen[j]] += weights[j] * (grad_weights[j] - (renormalize ? of_weights : 0.0f));
    for (Index e = 0; e < experts; ++e) {
      grad[e] = by_sigmoid ? grad[e] * sigmoid(-logits[e]) + grad_lse * exponential(logits[e] - lse)
                           : grad[e] + grad_lse * shares[e];
    }
  }

  static TURNOUT_INLINE float exponential(float x) { return power_of_two(x * LOG2_E); }
};
