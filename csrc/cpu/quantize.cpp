// To int8 with a scale for each row, and from the int32 sums of its matmuls back.
#include "runtime.h"

namespace {

using Ints = int32_t __attribute__((vector_size(4 * LANES)));
using Bytes = int8_t __attribute__((vector_size(LANES)));

struct Quantize {
  Floats x, factors;
  int8_t* values;
  float* scale;
  Index rows, width, own_scales;
};

// A row's second pass finds it in the cache.
void quantize(const Quantize& a) {
  parallel_rows(a.rows, a.width, [&](Index begin, Index end) {
    for (Index row = begin; row < end; ++row) {
      const auto real = [&](Index i, int lanes) TURNOUT_LAMBDA {
        Vec x = a.x.load(row * a.width + i, lanes);
        return a.factors ? x * a.factors.load(i, lanes) : x;
      };
      if (a.own_scales) {
        // As integers, magnitudes keep their order and NaN is above them all.
        const auto higher = [](Vec p, Vec q) TURNOUT_LAMBDA { return Ints(p) > Ints(q) ? p : q; };
        Vec most = splat(1e-30f);
        for_vectors(a.width, [&](Index i, int lanes) TURNOUT_LAMBDA { most = higher(most, magnitude(real(i, lanes))); });
        a.scale[row] = reduce(most, higher) * (1 / 127.0f);
      }
      const float inverse = 1 / a.scale[row];
      for_vectors(a.width, [&](Index i, int lanes) TURNOUT_LAMBDA {
        // Adding this leaves the nearest integer in the low bits.
        Vec scaled = smaller(larger(real(i, lanes) * inverse, splat(-127.0f)), splat(127.0f)) + 0x1.8p23f;
        write(a.values + row * a.width + i, __builtin_convertvector(Ints(scaled), Bytes), lanes);
      });
    }
  });
}

struct Dequantize {
  const int32_t* sums;
  const float* left_scale;
  Floats right_scale, bias, out;
  Index rows, width, add;
};

void dequantize(const Dequantize& a) {
  parallel_rows(a.rows, a.width, [&](Index begin, Index end) {
    for (Index row = begin; row < end; ++row) {
      for_vectors(a.width, [&](Index i, int lanes) TURNOUT_LAMBDA {
        const Index at = row * a.width + i;
        Vec x = __builtin_convertvector(read<Ints>(a.sums + at, 4 * lanes), Vec) * a.left_scale[row];
        if (a.right_scale) x *= a.right_scale.load(i, lanes);
        if (a.bias) x += a.bias.load(i, lanes);
        a.out.store(at, a.add ? x + a.out.load(at, lanes) : x, lanes);
      });
    }
  });
}

}  // namespace

EXPORT(quantize, Quantize)
EXPORT(dequantize, Dequantize)
