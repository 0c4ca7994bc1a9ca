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
  double cap;  // 0 for none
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
template <class T, class Stored>
float exponentials(const T* logits, Index size, float shift, const Stored* next, float* to) {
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

// Scores `logits`, which are those of `stored` or their capped copy, and writes the gradient over `stored`.
template <class T, class Logit>
void score_row(const CrossEntropy& a, Index row, T* stored, const Logit* logits, float* terms) {
  float shift = a.lse ? a.lse[row] : peak_of(logits, a.size);
  float found = exponentials(logits, a.size, shift, stored + a.columns, terms), total = a.lse ? 1 : found;
  if (!a.labels) {
    a.out[row] = shift + std::log(total);
    return;
  }
  Index column = a.labels[row] - a.first_id;
  bool here = column >= 0 && column < a.size;
  a.out[row] = here ? shift - load(logits + column, 1)[0] + std::log(total) : 0;
  if (!a.grad) return;
  if (here) terms[column] -= total;
  const float factor = a.labels[row] == a.ignore ? 0 : *a.grad / total, cap = a.cap;
  for_vectors(a.size, [&](Index i, int lanes) TURNOUT_LAMBDA {
    Vec grad = load(terms + i) * factor;
    store(stored + i, cap ? grad * soft_cap_slope(load(logits + i, lanes), cap) : grad, lanes);
  });
  std::fill(stored + a.size, stored + a.columns, T{});
}

template <class T>
void score(const CrossEntropy a, Index begin, Index end) {
  static thread_local Scratch memory;
  const Index padded = round_up(a.size, LANES);
  float *terms = memory.take<float>(2 * padded), *capped = terms + padded;
  for (Index row = begin; row < end; ++row) {
    T* logits = a.logits.as<T>() + row * a.columns;
    if (!a.cap) {
      score_row(a, row, logits, logits, terms);
      continue;
    }
    for_vectors(a.size, [&, cap = float(a.cap)](Index i, int lanes)
                            TURNOUT_LAMBDA { store(capped + i, soft_capped(load(logits + i, lanes), cap)); });
    score_row(a, row, logits, capped, terms);
  }
}

void cross_entropy(const CrossEntropy& a) {
  auto run = a.logits.is_bf16() ? score<BFloat16> : score<float>;
  parallel_rows(a.rows, a.columns, [&](Index begin, Index end) { run(a, begin, end); });
}

}  // namespace

EXPORT(cross_entropy, CrossEntropy)
