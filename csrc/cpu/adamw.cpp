// AdamW on many tensors at once. kernels/adamw.py says what each argument means.
#include <cmath>
#include <vector>

#include "runtime.h"

namespace {

struct Parameter {
  float* value;
  const float* grad;
  float *first, *second, *step;
  Index size;
};

struct AdamW {
  const Parameter* parameters;
  Index count;
  double lr, beta1, beta2, weight_decay, eps, divisor;
};

void update(const AdamW& a, const Parameter p, Index begin, Index end) {
  const float unscale = 1 / a.divisor, kept = 1 - a.lr * a.weight_decay, eps = a.eps;
  const float beta2 = a.beta2, new1 = 1 - a.beta1, new2 = 1 - a.beta2;
  const float rate = a.lr / (1 - std::pow(a.beta1, *p.step)), unbias = 1 / std::sqrt(1 - std::pow(a.beta2, *p.step));
  for_vectors(end - begin, [&](Index i, int lanes) TURNOUT_LAMBDA {
    Index at = begin + i;
    Vec grad = load(p.grad + at, lanes) * unscale, first = load(p.first + at, lanes);
    first += (grad - first) * new1;
    Vec second = load(p.second + at, lanes) * beta2 + grad * grad * new2;
    store(p.first + at, first, lanes), store(p.second + at, second, lanes);
    store(p.value + at, load(p.value + at, lanes) * kept - rate * first / (square_root(second) * unbias + eps), lanes);
  });
}

void adamw(const AdamW& a) {
  constexpr Index RUN = 1 << 15;
  std::vector<std::pair<const Parameter*, Index>> runs;
  for (const Parameter* p = a.parameters; p < a.parameters + a.count; ++p) {
    for (Index begin = 0; begin < p->size; begin += RUN) runs.emplace_back(p, begin);
    ++*p->step;
  }
  parallel(runs.size(), [&](Index run) {
    auto [p, begin] = runs[run];
    update(a, *p, begin, std::min(begin + RUN, p->size));
  });
}

}  // namespace

EXPORT(adamw, AdamW)
