// Rows that are grouped by expert: moving them, projecting them, and a whole mixture of MLPs.
// kernels/experts.py says what each argument means.
#include <array>

#include "../common/activation.h"
#include "matmul.h"
#include "runtime.h"

namespace {

// Runs `body(expert, rows)` for each expert. A large group gets all threads, and the small ones are tasks of one each.
template <class Body>
void for_groups(const Index* ends, Index experts, const Body& body) {
  auto rows = [=](Index expert) { return Span{expert ? ends[expert - 1] : 0, ends[expert]}; };
  const Index small = ends[experts - 1] / (8 * thread_count());
  for (Index expert = 0; expert < experts; ++expert) {
    if (rows(expert).size() > small) body(expert, rows(expert));
  }
  parallel(experts, [&](Index expert) {
    const OneThread alone;
    if (rows(expert).size() <= small) body(expert, rows(expert));
  });
}

// Working memory of a tensor's dtype.
Floats take(Scratch& memory, Floats like, Index count) {
  return {uintptr_t(memory.take<char>(count * like.element_size())) + like.is_bf16()};
}

// ---- Between tokens and rows

struct Move {
  Floats tokens, rows;
  const Index* places;
  const float* weights;
  Index count, active, width;
  Floats others;
  float* dots;
};

void spread(const Move& a) {
  parallel_rows(a.count, a.active * a.width, [&](Index begin, Index end) {
    for (Index pair = begin * a.active; pair < end * a.active; ++pair) {
      const Index at = a.places[pair] * a.width;
      const Floats token = a.tokens + pair / a.active * a.width, row = a.rows + at, other = a.others + at;
      const float weight = a.weights ? a.weights[pair] : 1.0f;
      Vec dot{};
      for_vectors(a.width, [&](Index i, int lanes) TURNOUT_LAMBDA {
        const Vec x = token.load(i, lanes);
        row.store(i, x * weight, lanes);
        if (other) dot += x * other.load(i, lanes);
      });
      if (other) a.dots[pair] = sum(dot);
    }
  });
}

void combine(const Move& a) {
  parallel_rows(a.count, a.active * a.width, [&](Index begin, Index end) {
    const Move m = a;
    for (Index token = begin; token < end; ++token) {
      const Index first = token * m.active, ahead = token + 1 < end ? m.active : 0;
      for_vectors(m.width, [&](Index i, int lanes) TURNOUT_LAMBDA {
        Vec total{};
        for (Index pair = first; pair < first + m.active; ++pair) {
          __builtin_prefetch((m.rows + (m.places[pair + ahead] * m.width + i)).as<char>());
          total += m.rows.load(m.places[pair] * m.width + i, lanes) * (m.weights ? m.weights[pair] : 1.0f);
        }
        m.tokens.store(token * m.width + i, total, lanes);
      });
    }
  });
}

// ---- Projections

// An (experts, outputs, inputs) weight, and its gradient if that is wanted.
struct Stack {
  Floats weight, grad;
  Index outputs, inputs;

  Floats of(Floats stack, Index expert) const { return stack + expert * outputs * inputs; }
  void project(Index expert, Index rows, Floats x, Floats out) const {
    matmul({{x, inputs, 1}, {of(weight, expert), 1, inputs}, {}, out, rows, outputs, inputs, false});
  }
  void to_input(Index expert, Index rows, Floats grad_out, Floats grad_x, bool add = false) const {
    matmul({{grad_out, outputs, 1}, {of(weight, expert), inputs, 1}, {}, grad_x, rows, inputs, outputs, add});
  }
  void to_weight(Index expert, Index rows, Floats grad_out, Floats x) const {
    if (!grad) return;
    if (!rows) return void(std::memset(of(grad, expert).as<char>(), 0, outputs * inputs * grad.element_size()));
    matmul({{grad_out, 1, outputs}, {x, inputs, 1}, {}, of(grad, expert), outputs, inputs, rows, false});
  }
};

// In the backward pass `out` is the output's gradient, and each of the other two gradients is optional.
struct Grouped {
  Stack stack;
  const Index* ends;
  Index experts;
  Floats x, out, grad_x;
};

void grouped_linear(const Grouped& a) {
  for_groups(a.ends, a.experts, [&, s = a.stack](Index expert, Span rows) {
    s.project(expert, rows.size(), a.x + rows.begin * s.inputs, a.out + rows.begin * s.outputs);
  });
}

void grouped_linear_backward(const Grouped& a) {
  for_groups(a.ends, a.experts, [&, s = a.stack](Index expert, Span rows) {
    const Floats grad = a.out + rows.begin * s.outputs;
    s.to_weight(expert, rows.size(), grad, a.x + rows.begin * s.inputs);
    if (a.grad_x) s.to_input(expert, rows.size(), grad, a.grad_x + rows.begin * s.inputs);
  });
}

// ---- The whole mixture
//
// An expert gathers its tokens, and goes through all of its matmuls while they are in the cache. A pair's weight
// multiplies its hidden units and not its output, so the backward pass needs neither the gathered inputs nor the
// outputs, only the `ups` and `gates` that a dense MLP keeps too.

// In the backward pass `out` is the output's gradient.
struct Mixture {
  Stack up, gate, down;
  const Index *ends, *pairs, *places;
  const float* weights;
  Index experts, tokens, active, kind;
  Floats x, ups, gates, out, grad_x;
  float* grad_weights;

  Index width() const { return up.inputs; }
  Index units() const { return up.outputs; }
};

Floats gather(const Mixture& a, Floats tokens, Span rows, Scratch& memory) {
  const Floats gathered = take(memory, tokens, rows.size() * a.width());
  const Index bytes = a.width() * tokens.element_size();
  parallel_rows(rows.size(), a.width(), [&](Index begin, Index end) {
    for (Index row = begin; row < end; ++row) {
      const Index token = a.pairs[rows.begin + row] / a.active;
      std::memcpy(gathered.as<char>() + row * bytes, tokens.as<char>() + token * bytes, bytes);
    }
  });
  return gathered;
}

// Fills `hidden`. Given the gradient of the unweighted hidden units in `grad_up`, it also fills the three gradients.
template <class T, int KIND>
void activate_rows(const Mixture& a, Span rows, Floats hidden, Floats grad_up, Floats grad_gate) {
  parallel_rows(rows.size(), a.units(), [&](Index begin, Index end) {
    const T *ups = (a.ups + rows.begin * a.units()).as<T>(), *gates = (a.gates + rows.begin * a.units()).as<T>();
    T *values = hidden.as<T>(), *by_up = grad_up.as<T>(), *by_gate = grad_gate.as<T>();
    for (Index row = begin, units = a.units(); row < end; ++row) {
      const Index pair = a.pairs[rows.begin + row];
      const float weight = a.weights ? a.weights[pair] : 1.0f;
      Vec dot{};
      for_vectors(units, [&](Index i, int lanes) TURNOUT_LAMBDA {
        const Index at = row * units + i;
        const Vec x = load(ups + at, lanes);
        const auto [curve, slope] = activated<KIND>(GATED<KIND> ? load(gates + at, lanes) : x);
        const Vec value = GATED<KIND> ? curve * x : curve;
        store(values + at, value * weight, lanes);
        if (!by_up) return;
        const Vec outer = load(by_up + at, lanes);
        dot += outer * value;
        if (GATED<KIND>) store(by_gate + at, outer * weight * x * slope, lanes);
        store(by_up + at, outer * weight * (GATED<KIND> ? curve : slope), lanes);
      });
      if (a.grad_weights) a.grad_weights[pair] = sum(dot);
    }
  });
}

template <class T>
constexpr std::array ACTIVATIONS{activate_rows<T, GELU>, activate_rows<T, GELU_TANH>, activate_rows<T, SWIGLU>,
                                 activate_rows<T, RELU2>, activate_rows<T, GEGLU>};

auto activation(const Mixture& a) { return (a.x.is_bf16() ? ACTIVATIONS<BFloat16> : ACTIVATIONS<float>)[a.kind]; }

thread_local Scratch for_rows, for_gathered, for_hidden, for_grad_up, for_grad_gate;

void experts(const Mixture& a) {
  const Floats outputs = take(for_rows, a.x, a.tokens * a.active * a.width());
  for_groups(a.ends, a.experts, [&](Index expert, Span rows) {
    const Index count = rows.size();
    const Floats x = gather(a, a.x, rows, for_gathered), hidden = take(for_hidden, x, count * a.units());
    a.up.project(expert, count, x, a.ups + rows.begin * a.units());
    if (a.gate.weight) a.gate.project(expert, count, x, a.gates + rows.begin * a.units());
    activation(a)(a, rows, hidden, {}, {});
    a.down.project(expert, count, hidden, outputs + rows.begin * a.width());
  });
  combine({a.out, outputs, a.places, nullptr, a.tokens, a.active, a.width(), {}, nullptr});
}

void experts_backward(const Mixture& a) {
  const Floats grad_rows = take(for_rows, a.x, a.tokens * a.active * a.width());
  for_groups(a.ends, a.experts, [&](Index expert, Span rows) {
    const Index count = rows.size(), size = count * a.units();
    const Floats grad = gather(a, a.out, rows, for_gathered), grad_x = grad_rows + rows.begin * a.width();
    const Floats hidden = take(for_hidden, grad, size), grad_up = take(for_grad_up, grad, size);
    const Floats grad_gate = a.gate.weight ? take(for_grad_gate, grad, size) : Floats{};
    a.down.to_input(expert, count, grad, grad_up);
    activation(a)(a, rows, hidden, grad_up, grad_gate);
    a.down.to_weight(expert, count, grad, hidden);
    const Floats x = a.up.grad || a.gate.grad ? gather(a, a.x, rows, for_gathered) : Floats{};
    a.up.to_weight(expert, count, grad_up, x);
    a.gate.to_weight(expert, count, grad_gate, x);
    a.up.to_input(expert, count, grad_up, grad_x);
    if (grad_gate) a.gate.to_input(expert, count, grad_gate, grad_x, true);
  });
  combine({a.grad_x, grad_rows, a.places, nullptr, a.tokens, a.active, a.width(), {}, nullptr});
}

}  // namespace

EXPORT(spread, Move)
EXPORT(combine, Move)
EXPORT(grouped_linear, Grouped)
EXPORT(grouped_linear_backward, Grouped)
EXPORT(experts, Mixture)
EXPORT(experts_backward, Mixture)
