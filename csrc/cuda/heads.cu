// Moving HEADS heads between two layouts, with rotary positions on the way. One layout is a packed projection,
// whose heads come in groups of SLOTS: queries, a key, and a value. The other is three separate tensors.
// With one slot, all heads are queries.
#include "../common/rows.h"
#include "reduce.cuh"
#include "strip.cuh"

// Rotary positions on VECTOR features of a head and their partners.
template <int VECTOR>
TURNOUT_INLINE void rotate_halves(float (&halves)[2][VECTOR], float position, Pack<float, VECTOR> frequencies,
                                  float magnitude) {
  // The fast sine and cosine are accurate only within half a turn of zero. Whole turns are taken off in two parts,
  // because the rounding of one turn to fp32 would be multiplied by their number.
  constexpr double TURN = 6.283185307179586;
  constexpr float HIGH = float(TURN), LOW = float(TURN - HIGH);
  UNROLLED(i, VECTOR) {
    // Rounded to fp32 before anything else is done with it, as in the reference.
    const float whole = __fmul_rn(position, frequencies[i]), turns = rintf(whole * float(1 / TURN));
    const float angle = fmaf(-turns, LOW, fmaf(-turns, HIGH, whole));
    rotate(halves[0][i], halves[1][i], magnitude * __cosf(angle), magnitude * __sinf(angle));
  }
}

// From a token to where one of its heads starts. Without a `key`, `query` is the whole packed projection.
template <int HEAD_DIM, int HEADS, int SLOTS>
TURNOUT_INLINE auto locate(int head, auto* query, auto* key, auto* value) {
  auto* first = query + head * HEAD_DIM;
  int heads = HEADS;
  if constexpr (GIVEN(key)) {
    const int slot = head % SLOTS, sharing = slot < SLOTS - 2 ? SLOTS - 2 : 1;
    first = (slot < SLOTS - 2 ? query + slot * HEAD_DIM : slot == SLOTS - 2 ? key : value);
    first += head / SLOTS * sharing * HEAD_DIM;
    heads = HEADS / SLOTS * sharing;
  }
  return [=](Index token) { return first + token * (heads * HEAD_DIM); };
}

// A thread's share of a token: VECTOR features of one head and, with two PARTS, the partners that they rotate with.
// The features after a head's first PAIRS pairs are paired among themselves, and never rotated.
template <int THREADS, int HEAD_DIM, int VECTOR, int ROWS, int HEADS, int SLOTS, int PAIRS, int PARTS = 2>
struct Features : Strip<THREADS, HEADS * HEAD_DIM / PARTS, VECTOR, ROWS> {
  static constexpr int PART = HEAD_DIM / PARTS;
  // A thread past the last head reads that head again, so that it can take part in shuffles.
  const bool live = this->column < HEADS * PART;
  const int head = live ? this->column / PART : HEADS - 1, pair = this->column % PART;
  const bool is_key = SLOTS > 1 && head % SLOTS == SLOTS - 2, is_value = SLOTS > 1 && head % SLOTS == SLOTS - 1;
  const bool leading = PAIRS == PART || pair < PAIRS, rotated = leading && !is_value;

  TURNOUT_INLINE int feature(int part) const {
    return leading ? pair + part * PAIRS : pair + PAIRS + part * (PART - PAIRS);
  }
  TURNOUT_INLINE auto rates(const auto* frequencies) const { return load<VECTOR>(frequencies, leading ? pair : 0); }
  TURNOUT_INLINE auto in(auto* query, auto* key, auto* value) const {
    return locate<HEAD_DIM, HEADS, SLOTS>(head, query, key, value);
  }

  // The mean over a head, from each of its threads' sums. They must be a power of two, within a warp.
  static TURNOUT_INLINE float mean(float sum) { return lanes_sum<PART / VECTOR>(sum) * (1.0f / HEAD_DIM); }
};

// With `positions`, queries and keys are rotated in `direction`, 1 or -1. With gains, RMSNorm comes before that.
template <int THREADS, int HEAD_DIM, int VECTOR, int ROWS, int HEADS, int SLOTS, int PAIRS>
TURNOUT_INLINE void move_heads(const auto* query, const auto* key, const auto* value, const auto* positions,
                               const auto* frequencies, float magnitude, float direction, Index tokens,
                               const auto* query_gain, const auto* key_gain, float eps, auto* to_query, auto* to_key,
                               auto* to_value) {
  constexpr int PARTS = GIVEN(positions) || GIVEN(query_gain) ? 2 : 1;
  const Features<THREADS, HEAD_DIM, VECTOR, ROWS, HEADS, SLOTS, PAIRS, PARTS> own;
  const auto source = own.in(query, key, value);
  const auto target = own.in(to_query, to_key, to_value);
  const auto rates = own.rates(frequencies);
  const auto* gain = own.is_key ? key_gain : query_gain;

  PACK_OF(query, VECTOR) packs[ROWS][PARTS];
  float places[ROWS];
  own.each(
      tokens,
      [&](int r, Index token) {
        UNROLLED(part, PARTS) packs[r][part] = load<VECTOR>(source(token), own.feature(part));
        if constexpr (GIVEN(positions)) places[r] = positions[token];
      },
      [&](int r, Index token) {
        float values[PARTS][VECTOR], squares = 0.0f;
        UNROLLED(part, PARTS) UNROLLED(i, VECTOR) {
          values[part][i] = packs[r][part][i];
          squares += values[part][i] * values[part][i];
        }
        if constexpr (GIVEN(gain)) {
          const float inverse_std = rsqrtf(own.mean(squares) + eps);
          if (!own.is_value) UNROLLED(part, PARTS) {
            const auto gains = load<VECTOR>(gain, own.feature(part));
            UNROLLED(i, VECTOR) values[part][i] *= inverse_std * gains[i];
          }
        }
        if constexpr (GIVEN(positions)) {
          if (own.rotated) rotate_halves(values, direction * places[r], rates, magnitude);
        }
        if (own.live) UNROLLED(part, PARTS) store(target(token), own.feature(part), values[part]);
      });
}

// The backward pass of `move_heads` with gains. Each group of blocks leaves in `gain_parts` a row of all heads.
template <int THREADS, int HEAD_DIM, int VECTOR, int ROWS, int HEADS, int SLOTS, int PAIRS>
TURNOUT_INLINE void join_normed_heads(const auto* query, const auto* key, const auto* value, const auto* qkv,
                                      const auto* positions, const auto* frequencies, float magnitude, Index tokens,
                                      const auto* query_gain, const auto* key_gain, float eps, auto* grad_qkv,
                                      float* gain_parts) {
  const Features<THREADS, HEAD_DIM, VECTOR, ROWS, HEADS, SLOTS, PAIRS> own;
  const auto arriving = own.in(query, key, value);
  const auto source = own.in(qkv, NONE, NONE);
  const auto target = own.in(grad_qkv, NONE, NONE);
  const auto rates = own.rates(frequencies);
  const auto* gain = own.is_key ? key_gain : query_gain;

  PACK_OF(qkv, VECTOR) grads[ROWS][2], inputs[ROWS][2];
  float places[ROWS], for_gain[2][VECTOR] = {};
  own.each(
      tokens,
      [&](int r, Index token) {
        UNROLLED(part, 2) {
          grads[r][part] = load<VECTOR>(arriving(token), own.feature(part));
          if (!own.is_value) inputs[r][part] = load<VECTOR>(source(token), own.feature(part));
          else inputs[r][part] = {};
        }
        if constexpr (GIVEN(positions)) places[r] = positions[token];
      },
      [&](int r, Index token) {
        float values[2][VECTOR], squares = 0.0f, products = 0.0f;
        UNROLLED(part, 2) UNROLLED(i, VECTOR) {
          values[part][i] = grads[r][part][i];
          squares += inputs[r][part][i] * inputs[r][part][i];
        }
        if constexpr (GIVEN(positions)) {
          if (own.rotated) rotate_halves(values, -places[r], rates, magnitude);
        }
        const float inverse_std = rsqrtf(own.mean(squares) + eps);
        if (!own.is_value) UNROLLED(part, 2) {
          const auto gains = load<VECTOR>(gain, own.feature(part));
          UNROLLED(i, VECTOR) {
            const float product = values[part][i] * inputs[r][part][i] * inverse_std;
            for_gain[part][i] += product;
            products += product * gains[i];
            values[part][i] *= gains[i];
          }
        }
        const float mean_product = own.mean(products);
        if (!own.is_value) UNROLLED(part, 2) UNROLLED(i, VECTOR) {
          const float unit = inputs[r][part][i] * inverse_std;
          values[part][i] = norm_input_grad(values[part][i], unit, 0.0f, mean_product, inverse_std);
        }
        if (own.live) UNROLLED(part, 2) store(target(token), own.feature(part), values[part]);
      });
  if (own.live) UNROLLED(part, 2) store(own.in(gain_parts, NONE, NONE)(own.group), own.feature(part), for_gain[part]);
}
