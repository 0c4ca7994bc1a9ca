// Moving HEADS heads between two layouts, with rotary positions on the way. One layout is a packed projection,
// whose heads come in groups of SLOTS: queries, a key, and a value. The other is three separate tensors.
// With one slot, all heads are queries.
#include "../common/rows.h"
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

// With `positions`, a thread takes features of a head and their partners, and rotates queries and keys in `direction`,
// 1 or -1. The features after a head's first PAIRS pairs are paired among themselves, and only copied.
template <int THREADS, int HEAD_DIM, int VECTOR, int ROWS, int HEADS, int SLOTS, int PAIRS>
TURNOUT_INLINE void move_heads(const auto* query, const auto* key, const auto* value, const auto* positions,
                               const auto* frequencies, float magnitude, float direction, Index tokens, auto* to_query,
                               auto* to_key, auto* to_value) {
  constexpr int PARTS = GIVEN(positions) ? 2 : 1, PART = HEAD_DIM / PARTS;
  const Strip<THREADS, HEADS * PART, VECTOR, ROWS> strip;
  if (strip.column >= HEADS * PART) return;
  const int head = strip.column / PART, pair = strip.column % PART;
  const bool rotated = PAIRS == PART || pair < PAIRS;
  const int feature = rotated ? pair : pair + PAIRS, partner = rotated ? PAIRS : PART - PAIRS;
  const auto source = locate<HEAD_DIM, HEADS, SLOTS>(head, query, key, value);
  const auto target = locate<HEAD_DIM, HEADS, SLOTS>(head, to_query, to_key, to_value);
  const auto rates = load<VECTOR>(frequencies, rotated ? pair : 0);

  PACK_OF(query, VECTOR) packs[ROWS][PARTS];
  float places[ROWS];
  strip.each(
      tokens,
      [&](int r, Index token) {
        UNROLLED(part, PARTS) packs[r][part] = load<VECTOR>(source(token), feature + part * partner);
        if constexpr (GIVEN(positions)) places[r] = positions[token];
      },
      [&](int r, Index token) {
        float values[PARTS][VECTOR];
        UNROLLED(part, PARTS) UNROLLED(i, VECTOR) values[part][i] = packs[r][part][i];
        if constexpr (GIVEN(positions)) {
          const bool is_value = SLOTS > 1 && head % SLOTS == SLOTS - 1;
          if (rotated && !is_value) rotate_halves(values, direction * places[r], rates, magnitude);
        }
        UNROLLED(part, PARTS) store(target(token), feature + part * partner, values[part]);
      });
}
