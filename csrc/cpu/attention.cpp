// Attention, forward and backward. Scores exist only for a strip of queries and a block of keys at a time, and
// only for the keys that the strip sees.
#include <cmath>
#include <numeric>

#include "../common/device.h"
#include "runtime.h"
#include "tile.h"

namespace {

// A (batch, tokens, kv_heads, group, head_dim) tensor with any strides but the last. Keys and values have one member.
struct Heads {
  Floats data;
  Index batch_stride, token_stride, head_stride, member_stride;

  Floats at(Index batch, Index token, Index head, Index member = 0) const {
    return data + (batch * batch_stride + token * token_stride + head * head_stride + member * member_stride);
  }
};

struct Attention {
  Heads query, key, value, out;
  float* lse;             // (batch, kv_heads, group, queries)
  const int64_t* starts;  // (batch, queries), or none
  Index offset, batch, queries, keys, kv_heads, group, head_dim;
};

struct AttentionBackward {
  Attention forward;
  Heads grad, grad_query, grad_key, grad_value;
};

// The work on one key head of one sample: blocks of queries, dealt among `parts` tasks.
template <class T>
struct Task {
  static constexpr Index QUERY_BLOCK = 8 * TILE_ROWS * PER_WORD<T>;

  const Attention& a;
  Index batch, head, part, parts;
  Index words = divide_up(a.head_dim, PER_WORD<T>), padded_dim = round_up(a.head_dim, LANES);
  float scale = 1 / std::sqrt(float(a.head_dim));
  // No query sees the keys after these.
  Index keys = std::clamp<Index>(a.offset + a.queries, 0, a.keys);

  // More than one part only where the heads alone would leave threads idle.
  static Index count_parts(const Attention& a) {
    Index threads = thread_count(), heads = a.batch * a.kv_heads;
    Index even = threads / std::gcd(threads, heads), enough = divide_up(4 * threads, heads);
    return std::max<Index>(1, std::min({even, enough, a.group * divide_up(a.queries, QUERY_BLOCK)}));
  }

  static Task number(const Attention& a, Index task, Index parts) {
    return {a, task / parts / a.kv_heads, task / parts % a.kv_heads, task % parts, parts};
  }

  // Calls `body(member, queries)` for this task's blocks.
  template <class Body>
  void for_blocks(Body body) const {
    for (Index unit = part; unit < a.group * divide_up(a.queries, QUERY_BLOCK); unit += parts) {
      Index first = unit / a.group * QUERY_BLOCK;
      body(unit % a.group, Span{first, std::min(first + QUERY_BLOCK, a.queries)});
    }
  }

  Span seen_by(Index query) const {
    if (query >= a.queries) return {0, 0};
    Index start = a.starts ? a.starts[batch * a.queries + query] : 0;
    return {std::clamp<Index>(start, 0, keys), std::clamp<Index>(a.offset + query + 1, 0, keys)};
  }

  // All that some of these queries see, from the start of a panel.
  Span seen_by(Span queries) const {
    return {round_down(seen_by(queries.begin).begin, PANEL), seen_by(std::min(queries.end, a.queries) - 1).end};
  }

  // Sets to -inf the scores, of the keys `scored` and on to a whole vector, that the query does not see.
  void hide(float* scores, Span scored, Index query) const {
    Span seen = seen_by(query);
    Index begin = std::clamp<Index>(seen.begin - scored.begin, 0, scored.size());
    Index end = std::clamp<Index>(seen.end - scored.begin, 0, scored.size());
    if (begin) std::fill_n(scores, begin, -INFINITE);
    for (Index i = round_down(end, LANES); i < scored.size(); i += LANES) {
      store(scores + i, first_lanes(load(scores + i), end - i, -INFINITE));
    }
  }

  // Starts to fetch rows. They lie too far apart for the processor to foresee.
  TURNOUT_INLINE void fetch(const Heads& x, Span tokens, Index member = 0) const {
    for (Index token = tokens.begin; token < tokens.end; ++token) {
      const T* row = x.at(batch, token, head, member).as<T>();
      for (Index i = 0; i < a.head_dim; i += 64 / sizeof(T)) __builtin_prefetch(row + i, 0, 2);
    }
  }

  // Starts to fetch keys and values of the next head, which this thread likely packs next.
  TURNOUT_INLINE void fetch_next_head(Span tokens) const {
    Index next = batch * a.kv_heads + head + 1;
    if (next == a.batch * a.kv_heads) return;
    for (const Heads* x : {&a.key, &a.value}) number(a, next, 1).fetch(*x, tokens.within({0, keys}));
  }

  float* lse(Index member) const { return a.lse + ((batch * a.kv_heads + head) * a.group + member) * a.queries; }

  // Rows of a tensor as the right matrix of a product: with `head_dim` as the depth, or as the columns.
  Right by_feature(const Heads& x, Scratch& memory) const {
    Word* to = memory.take<Word>(round_up(keys, PANEL) * words);
    return pack_transposed(x.at(batch, 0, head).as<T>(), x.token_stride, a.head_dim, keys, to);
  }
  Right by_token(const Heads& x, Span tokens, Index member, Scratch& memory) const {
    Word* to = memory.take<Word>(round_up(a.head_dim, PANEL) * divide_up(tokens.size(), PER_WORD<T>));
    return pack(x.at(batch, tokens.begin, head, member).as<T>(), x.token_stride, tokens.size(), a.head_dim, to);
  }

  // A block's rows as a left matrix, with a row of zeros after them to complete a word.
  Left rows(const Heads& x, Span queries, Index member, Scratch& memory) const {
    Word* to = memory.take<Word>((queries.size() + 1) * words);
    std::fill_n(to + queries.size() * words, words, 0);
    return copy_rows(x.at(batch, queries.begin, head, member).as<T>(), x.token_stride, queries.size(), a.head_dim, to);
  }
};

// ---- Forward

constexpr Index FORWARD_KEYS = 512, FORWARD_STRIDE = FORWARD_KEYS + 32;

// A strip's softmax so far. Its rows go through each loop together, so that none waits for its own last result.
struct Softmax {
  Vec total[TILE_ROWS];
  float peak[TILE_ROWS];  // The largest score, before scaling.

  Softmax() { std::fill_n(total, TILE_ROWS, Vec{}), std::fill_n(peak, TILE_ROWS, -INFINITE); }

  // Turns more scores into weights, and rescales `mixed`, the weighted sums of the earlier values, to match.
  template <class T>
  void extend(const float* scores, Index count, float factor, T* weights, float* mixed, Index width) {
    Vec peaks[TILE_ROWS], sums[TILE_ROWS];
    float shift[TILE_ROWS];
    UNROLLED for (int row = 0; row < TILE_ROWS; ++row) peaks[row] = splat(peak[row]), sums[row] = total[row];
    for (Index i = 0; i < count; i += LANES) {
      UNROLLED for (int row = 0; row < TILE_ROWS; ++row) peaks[row] =
          larger(load(scores + row * FORWARD_STRIDE + i), peaks[row]);
    }
    UNROLLED for (int row = 0; row < TILE_ROWS; ++row) {
      float before = std::exchange(peak[row], largest(peaks[row]));
      shift[row] = peak[row] == -INFINITE ? 0 : peak[row];
      if (before == -INFINITE) continue;
      Vec fade = power_of_two(splat((before - shift[row]) * factor));
      for (Index i = row * width; i < (row + 1) * width; i += LANES) store(mixed + i, load(mixed + i) * fade);
      sums[row] *= fade;
    }
    for (Index i = 0; i < count; i += LANES) {
      Vec x[TILE_ROWS];
      UNROLLED for (int row = 0; row < TILE_ROWS; ++row) {
        x[row] = power_of_two((load(scores + row * FORWARD_STRIDE + i) - shift[row]) * factor);
      }
      UNROLLED for (int row = 0; row < TILE_ROWS; ++row) store(weights + row * FORWARD_STRIDE + i, x[row]),
          sums[row] += x[row];
    }
    UNROLLED for (int row = 0; row < TILE_ROWS; ++row) total[row] = sums[row];
  }
};

template <class T>
void forward(const Task<T>& t) {
  constexpr Index KEY_BLOCK = FORWARD_KEYS, STRIDE = FORWARD_STRIDE;
  static thread_local Scratch key_memory, value_memory, query_memory, mixed_memory;
  const Attention& a = t.a;
  Right key = t.by_feature(a.key, key_memory), value = t.by_token(a.value, {0, t.keys}, 0, value_memory);
  alignas(64) float scores[TILE_ROWS * STRIDE];
  alignas(64) T weights[TILE_ROWS * STRIDE];

  t.for_blocks([&](Index member, Span block) {
    Left query = t.rows(a.query, block, member, query_memory);
    float* mixed = mixed_memory.zeros(Task<T>::QUERY_BLOCK * t.padded_dim);
    Softmax softmax[Task<T>::QUERY_BLOCK / TILE_ROWS];
    Span seen = t.seen_by(block);
    for (Index first = seen.begin; first < seen.end; first += KEY_BLOCK) {
      for (Index top = 0; top < block.size(); top += TILE_ROWS) {
        Index rows = std::min<Index>(TILE_ROWS, block.size() - top), q = block.begin + top;
        Span keys = t.seen_by(Span{q, q + rows}).within({first, first + KEY_BLOCK});
        if (keys.size() <= 0) continue;
        multiply<T>(rows, round_up(keys.size(), LANES), t.words, query.at(top, 0), key.at(0, keys.begin),
                    Target::set(scores, STRIDE));
        for (Index row = 0; row < TILE_ROWS; ++row) t.hide(scores + row * STRIDE, keys, q + row);
        softmax[top / TILE_ROWS].extend(scores, keys.size(), t.scale * LOG2_E, weights, mixed + top * t.padded_dim,
                                        t.padded_dim);
        if (first == seen.begin) {
          t.fetch(a.out, {q, q + rows}, member);
          if (!member) t.fetch_next_head({q, q + rows});
          t.fetch(a.query, Span{q + Task<T>::QUERY_BLOCK, q + rows + Task<T>::QUERY_BLOCK}.within({0, a.queries}),
                  member);
        }
        multiply<T>(rows, t.padded_dim, divide_up(keys.size(), PER_WORD<T>),
                    {weights, STRIDE * sizeof(T), sizeof(Word)}, value.at(keys.begin / PER_WORD<T>, 0),
                    Target::add(mixed + top * t.padded_dim, t.padded_dim));
      }
    }
    for (Index row = 0; row < block.size(); ++row) {
      const Softmax& strip = softmax[row / TILE_ROWS];
      float total = sum(strip.total[row % TILE_ROWS]), share = total == 0 ? 0 : 1 / total;
      t.lse(member)[block.begin + row] = strip.peak[row % TILE_ROWS] * t.scale + std::log(total);
      T* out = a.out.at(t.batch, block.begin + row, t.head, member).template as<T>();
      const float* from = mixed + row * t.padded_dim;
      for_vectors(a.head_dim,
                  [&](Index i, int lanes) TURNOUT_LAMBDA { store(out + i, load(from + i) * share, lanes); });
    }
  });
}

template <class T>
void forward_all(const Attention& a) {
  Index parts = Task<T>::count_parts(a);
  parallel(a.batch * a.kv_heads * parts, [&](Index task) { forward(Task<T>::number(a, task, parts)); });
}

void attention(const Attention& a) {
  if (a.batch && a.kv_heads) a.query.data.is_bf16() ? forward_all<BFloat16>(a) : forward_all<float>(a);
}

// ---- Backward

// Adds this task's share of the gradients of the keys and values to `sums`, which is (2, a.keys, padded_dim).
template <class T>
void backward(const Task<T>& t, const AttentionBackward& b, float* sums) {
  constexpr Index KEY_BLOCK = 192, STRIDE = KEY_BLOCK + 16, PAIR = PER_WORD<T>, QUERY_BLOCK = Task<T>::QUERY_BLOCK;
  static_assert(KEY_BLOCK % PANEL == 0);
  static thread_local Scratch memory[10];
  const Attention& a = t.a;
  Right key = t.by_feature(a.key, memory[0]), value = t.by_feature(a.value, memory[1]);
  Right key_rows = t.by_token(a.key, {0, t.keys}, 0, memory[2]);
  // A block's weights and score gradients, with queries as the depth.
  Word* weights = memory[3].take<Word>(QUERY_BLOCK / PAIR * STRIDE);
  Word* slopes = memory[4].take<Word>(QUERY_BLOCK / PAIR * STRIDE);
  // A strip's scores, weight gradients, and score gradients with keys as the depth.
  alignas(64) float scores[TILE_ROWS * STRIDE], spread[TILE_ROWS * STRIDE];
  alignas(64) T strip_slopes[TILE_ROWS * STRIDE];
  const float scale = t.scale, factor = scale * LOG2_E;
  const Index width = t.padded_dim;

  t.for_blocks([&](Index member, Span block) {
    Left query = t.rows(a.query, block, member, memory[5]), grad = t.rows(b.grad, block, member, memory[6]);
    Right query_rows = t.by_token(a.query, block, member, memory[7]);
    Right grad_rows = t.by_token(b.grad, block, member, memory[8]);
    float* grad_query = memory[9].zeros(QUERY_BLOCK * width);
    float shift[QUERY_BLOCK] = {}, mean[QUERY_BLOCK] = {};
    for (Index row = 0; row < block.size(); ++row) {
      const T* g = b.grad.at(t.batch, block.begin + row, t.head, member).template as<T>();
      const T* out = a.out.at(t.batch, block.begin + row, t.head, member).template as<T>();
      Vec products{};
      for_vectors(a.head_dim,
                  [&](Index i, int lanes) TURNOUT_LAMBDA { products += load(g + i, lanes) * load(out + i, lanes); });
      float lse = t.lse(member)[block.begin + row];
      mean[row] = sum(products), shift[row] = lse == -INFINITE ? 0 : lse * LOG2_E;
    }

    Span seen = t.seen_by(block);
    Index height = round_up(block.size(), PAIR);
    for (Index first = seen.begin; first < seen.end; first += KEY_BLOCK) {
      Span all = seen.within({first, first + KEY_BLOCK});
      for (Index top = 0; top < height; top += TILE_ROWS) {
        Index rows = std::min<Index>(TILE_ROWS, height - top), q = block.begin + top;
        Span keys = t.seen_by(Span{q, q + rows}).within(all);
        if (keys.size() <= 0) keys = {first, first};
        Index count = round_up(keys.size(), LANES), skipped = keys.begin - first;
        multiply<T>(rows, count, t.words, query.at(top, 0), key.at(0, keys.begin), Target::set(scores, STRIDE));
        multiply<T>(rows, count, t.words, grad.at(top, 0), value.at(0, keys.begin), Target::set(spread, STRIDE));
        for (Index row = 0; row < rows; ++row) t.hide(scores + row * STRIDE, keys, q + row);
        for (Index row = 0; row < rows; row += PAIR) {
          Word *weight_line = weights + (top + row) / PAIR * STRIDE, *slope_line = slopes + (top + row) / PAIR * STRIDE;
          auto clear = [&](Index begin, Index end) TURNOUT_LAMBDA {
            for (Index i = begin; i < end; i += LANES) write(weight_line + i, Bits{}), write(slope_line + i, Bits{});
          };
          clear(0, skipped), clear(skipped + count, all.size());
          for (Index i = 0; i < count; i += LANES) {
            Vec weight[PAIR], slope[PAIR];
            UNROLLED for (Index r = 0; r < PAIR; ++r) {
              Index at = (row + r) * STRIDE + i;
              // Rounding in the logsumexp of huge scores could otherwise make a weight infinite.
              weight[r] = power_of_two(smaller(Vec{}, load(scores + at) * factor - shift[top + row + r]));
              slope[r] = weight[r] * (load(spread + at) - mean[top + row + r]) * scale;
              store(strip_slopes + at, slope[r]);
            }
            write(weight_line + skipped + i, to_words(weight)), write(slope_line + skipped + i, to_words(slope));
          }
        }
        if (!count) continue;
        if (first == seen.begin) {
          Span strip = block.within({q, q + rows}),
               below = Span{q + QUERY_BLOCK, q + rows + QUERY_BLOCK}.within({0, a.queries});
          t.fetch(b.grad_query, strip, member);
          if (!member) t.fetch_next_head(strip);
          for (const Heads* x : {&a.query, &a.out, &b.grad}) t.fetch(*x, below, member);
        }
        multiply<T>(rows, width, divide_up(keys.size(), PAIR), {strip_slopes, STRIDE * sizeof(T), sizeof(Word)},
                    key_rows.at(keys.begin / PAIR, 0), Target::add(grad_query + top * width, width));
      }

      auto add_to_keys = [&](const Word* by_query, Right right, float* total) {
        for (Index k = all.begin; k < all.end; k += TILE_ROWS) {
          Index word = std::max<Index>(0, k - a.offset - block.begin) / PAIR;  // Earlier queries do not see key k.
          Left left = Left{by_query, sizeof(Word), STRIDE * sizeof(Word)}.at(k - first, word);
          multiply<T>(std::min<Index>(TILE_ROWS, all.end - k), width, height / PAIR - word, left, right.at(word, 0),
                      Target::add(total + k * width, width));
        }
      };
      add_to_keys(slopes, query_rows, sums);
      add_to_keys(weights, grad_rows, sums + a.keys * width);
    }
    for (Index row = 0; row < block.size(); ++row) {
      convert(Floats::of(grad_query + row * width), b.grad_query.at(t.batch, block.begin + row, t.head, member),
              a.head_dim);
    }
  });
}

template <class T>
void backward_all(const AttentionBackward& b) {
  static thread_local Scratch own_memory, shared_memory;
  const Attention& a = b.forward;
  Index parts = Task<T>::count_parts(a), heads = a.batch * a.kv_heads;
  Index width = round_up(a.head_dim, LANES), size = 2 * a.keys * width;
  auto finish = [&](Index head, float* sums) {
    for (Index part = 1; part < parts; ++part) {
      for (Index i = 0; i < size; i += LANES) add_to(sums + i, load(sums + part * size + i));
    }
    const Task<T> t = Task<T>::number(a, head, 1);
    for (Index k = 0; k < a.keys; ++k) {
      for (const Heads* x : {&b.grad_key, &b.grad_value}) t.fetch(*x, Span{k + 8, k + 9}.within({0, a.keys}));
      convert(Floats::of(sums + k * width), b.grad_key.at(t.batch, k, t.head), a.head_dim);
      convert(Floats::of(sums + (a.keys + k) * width), b.grad_value.at(t.batch, k, t.head), a.head_dim);
    }
  };
  float* shared = parts > 1 ? shared_memory.take<float>(heads * parts * size) : nullptr;
  parallel(heads * parts, [&](Index task) {
    float* sums = shared ? shared + task * size : own_memory.take<float>(size);
    std::fill_n(sums, size, 0.0f);
    backward(Task<T>::number(a, task, parts), b, sums);
    if (!shared) finish(task, sums);
  });
  if (shared) parallel(heads, [&](Index head) { finish(head, shared + head * parts * size); });
}

void attention_backward(const AttentionBackward& b) {
  if (b.forward.batch && b.forward.kv_heads)
    b.forward.query.data.is_bf16() ? backward_all<BFloat16>(b) : backward_all<float>(b);
}

}  // namespace

EXPORT(attention, Attention)
EXPORT(attention_backward, AttentionBackward)
