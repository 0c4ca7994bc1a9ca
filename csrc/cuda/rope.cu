// Rotary positions on a packed projection, whose heads come in groups of SLOTS: queries, a key, and a value.
#include "../common/rows.h"
#include "pack.cuh"

// The fast sine and cosine are accurate only within half a turn of zero. A turn is taken off in two parts,
// because its rounding to fp32 would be multiplied by the number of turns.
TURNOUT_INLINE float within_half_turn(float angle) {
  constexpr double TURN = 6.283185307179586;
  constexpr float HIGH = float(TURN), LOW = float(TURN - HIGH);
  const float turns = rintf(angle * float(1 / TURN));
  return fmaf(-turns, LOW, fmaf(-turns, HIGH, angle));
}

// A thread turns VECTOR features of a head's first half, with their partners in the second.
template <int THREADS, int HEAD_DIM, int VECTOR, int HEADS, int SLOTS>
TURNOUT_INLINE void rope(const auto* qkv, const Index* positions, const float* frequencies, float direction,
                         Index tokens, auto* turned) {
  constexpr int HALF = HEAD_DIM / 2, PER_HEAD = HALF / VECTOR;
  const Index thread = Index(blockIdx.x) * THREADS + threadIdx.x, head = thread / PER_HEAD, token = head / HEADS;
  if (token >= tokens) return;
  const int feature = thread % PER_HEAD * VECTOR;
  const Index at = head * HEAD_DIM + feature;
  const auto firsts = load<VECTOR>(qkv, at), seconds = load<VECTOR>(qkv, at + HALF);
  const auto rates = load<VECTOR>(frequencies, feature);
  const float position = direction * positions[token];
  const bool is_value = head % SLOTS == SLOTS - 1;

  float first[VECTOR], second[VECTOR];
  UNROLLED(i, VECTOR) {
    first[i] = firsts[i];
    second[i] = seconds[i];
    // The angle is rounded to fp32 before anything else is done with it, as in the reference.
    const float angle = within_half_turn(__fmul_rn(position, rates[i]));
    if (!is_value) rotate(first[i], second[i], __cosf(angle), __sinf(angle));
  }
  store(turned, at, first);
  store(turned, at + HALF, second);
}
