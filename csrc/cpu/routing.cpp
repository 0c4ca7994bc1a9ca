// Choosing each token's experts, and sorting the choices. kernels/routing.py says what each argument means.
#include "../common/routing.h"

#include <vector>

#include "runtime.h"

namespace {

struct Route {
  Router<Index> router;
  Index tokens;
  const float *logits, *bias;
  Index* chosen;
  float *weights, *shares, *lse;
  const float *grad_weights, *grad_shares, *grad_lse;
  float* grad;
};

// A logit costs about as much as this many elements of the other kernels.
constexpr Index COST = 16;

void route(const Route& a) {
  parallel_rows(a.tokens, COST * a.router.experts, [&](Index begin, Index end) {
    for (Index token = begin; token < end; ++token) {
      const Index all = token * a.router.experts, own = token * a.router.active;
      a.router.forward(a.logits + all, a.bias, a.chosen + own, a.weights + own, a.shares + all, a.lse + token);
    }
  });
}

void route_backward(const Route& a) {
  parallel_rows(a.tokens, COST * a.router.experts, [&](Index begin, Index end) {
    for (Index token = begin; token < end; ++token) {
      const Index all = token * a.router.experts, own = token * a.router.active;
      a.router.backward(a.logits + all, a.chosen + own, a.weights + own, a.shares + all, a.lse[token],
                        a.grad_weights + own, a.grad_shares + all, a.grad_lse[token], a.grad + all);
    }
  });
}

struct Group {
  const Index* chosen;
  Index count, experts;
  Index *ends, *pairs, *places;
};

// A counting sort. Each expert's entry in `ends` starts at its first row, and moves on as its rows are placed.
void group(const Group& a) {
  std::vector<Index> sizes(a.experts);
  for (Index pair = 0; pair < a.count; ++pair) ++sizes[a.chosen[pair]];
  for (Index expert = 0, first = 0; expert < a.experts; first += sizes[expert++]) a.ends[expert] = first;
  for (Index pair = 0; pair < a.count; ++pair) a.pairs[a.places[pair] = a.ends[a.chosen[pair]]++] = pair;
}

}  // namespace

EXPORT(route, Route)
EXPORT(route_backward, Route)
EXPORT(group, Group)
