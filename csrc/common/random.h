// Counter-based random bits, equal to those of turnout/model/random.py and `dropout_mask`.
#pragma once
#include "device.h"

template <class U>
TURNOUT_INLINE U mix(U x) {
  x = (x ^ (x >> 16)) * 0x21F0AAADu;
  x = (x ^ (x >> 15)) * 0x735A2D97u;
  return x ^ (x >> 15);
}

// The half of `fold` that does not depend on the key, so that rows can share it.
template <class U>
TURNOUT_INLINE U scatter(U counter) {
  return mix(counter + 0x9E3779B9u);
}

TURNOUT_INLINE unsigned fold(unsigned key, unsigned counter) { return mix(key ^ scatter(counter)); }

TURNOUT_INLINE unsigned dropout_row_key(unsigned sample_key, unsigned site, unsigned position) {
  return fold(fold(sample_key, site), position);
}

// What dropout multiplies a feature by. `scattered` is `scatter(feature)`, `threshold` is int(rate * 2**32),
// and `scale` is 1 / (1 - rate).
template <class V, class U>
TURNOUT_INLINE V dropout_factor(unsigned row_key, U scattered, unsigned threshold, float scale) {
  return mix(scattered ^ row_key) >= threshold ? V{} + scale : V{};
}
