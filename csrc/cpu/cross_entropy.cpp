// Cross-entropy of a chunk of logits. kernels/cross_entropy.py says what each argument means.
#include <cmath>

#include "../common/rows.h"
#include "runtime.h"

namespace {

// Without labels, `out` gets each row's logsumexp instead of its loss.
struct CrossEntropy {
  Floats logits;
  float* out;
  Index rows, columns, size;
  const int64_t* labels;
  Index first_id, ignore;
  const float *lse, *grad;
};

template <class T>
float peak_of(const T* logits, Index size) {
  // Several maxima, because each waits for its last.
  Vec peaks[4] = {splat(-INFINITE), splat(-INFINITE), splat(-INFINITE), splat(-INFINITE)};
  Index first = 0;
  for (; first + 4 * LANES <= size; first += 4 * LANES) {
    UNROLLED for (int v = 0; v < 4; ++v) peaks[v] = larger(load(logits + first + v * LANES), peaks[v]);
  }
  Vec peak = larger(larger(peaks[0], peaks[1]), larger(peaks[2], peaks[3]));
  for_vectors(size - first, [&](Index i, int lanes) TURNOUT_LAMBDA {
    peak = larger(first_lanes(load(logits + first + i, lanes), lanes, -INFINITE), peak);
  });
  return largest(peak);
}

// Writes exp(logit - shift) and returns its sum, taken in runs so that small terms are not lost beside large ones.
template <class T>
float exponentials(const T* logits, Index size, float shift, const T* next, float* to) {
  constexpr Index RUN = 64 * LANES;
  double total = 0;
  for (Index first = 0; first < size; first += RUN) {
    Vec sums{};
    for_vectors(std::min(RUN, size - first), [&](Index i, int lanes) TURNOUT_LAMBDA {
      __builtin_prefetch(next + first + i, 0, 2);  // This pass has arithmetic to hide the next row's fetching behind.
      Vec term = first_lanes(shifted_exp(load(logits + first + i, lanes), shift), lanes, 0);
      store(to + first + i, term);
      sums += term;
    });
    total += sum(sums);
  }
  return total;
}

template <class T>
void score(const CrossEntropy a, Index begin, Index end) {
  static thread_local Scratch memory;
  float* terms = memory.take<float>(round_up(a.size, LANES));
  for (Index row = begin; row < end; ++row) {
    T* logits = a.logits.as<T>() + row * a.columns;
    float shift = a.lse ? a.lse[row] : peak_of(logits, a.size);
    float found = exponentials(logits, a.size, shift, logits + a.columns, terms), total = a.lse ? 1 : found;
    if (!a.labels) {
      a.out[row] = shift + std::log(total);
      continue;
    }
    Index column = a.labels[row] - a.first_id;
    bool here = column >= 0 && column < a.size;
    a.out[row] = here ? shift - load(logits + column, 1)[0] + std::log(total) : 0;
    if (!a.grad) continue;
    if (here) terms[column] -= total;
    float factor = a.labels[row] == a.ignore ? 0 : *a.grad / total;
    for_vectors(a.size, [&](Index i, int lanes) TURNOUT_LAMBDA { store(logits + i, load(terms + i) * factor, lanes); });
    std::fill(logits + a.size, logits + a.columns, T{});
  }
}

void cross_entropy(const CrossEntropy& a) {
  auto run = a.logits.is_bf16() ? score<BFloat16> : score<float>;
  parallel_rows(a.rows, a.columns, [&](Index begin, Index end) { run(a, begin, end); });
}

}  // namespace

EXPORT(cross_entropy, CrossEntropy)
