// Vectors of floats, and their way to and from memory. The compiler's vector extensions make this portable;
// intrinsics appear only where an instruction set has something better.
#pragma once
#include <algorithm>
#include <cstdint>
#include <cstring>
#include <limits>
#include <utility>
#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
#include <arm_neon.h>
#endif

#define TURNOUT_INLINE inline __attribute__((always_inline))
#define TURNOUT_LAMBDA __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

#if defined(__AVX512F__)
constexpr int LANES = 16;
#elif defined(__AVX2__)
constexpr int LANES = 8;
#else
constexpr int LANES = 4;
#endif

using Index = int64_t;
using Vec = float __attribute__((vector_size(4 * LANES)));
using Bits = uint32_t __attribute__((vector_size(4 * LANES)));
using Halves = uint16_t __attribute__((vector_size(2 * LANES)));
enum class BFloat16 : uint16_t {};

constexpr float INFINITE = std::numeric_limits<float>::infinity();
constexpr Index divide_up(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return divide_up(a, b) * b; }
constexpr Index round_down(Index a, Index b) { return a / b * b; }

// Calls `body(first, lanes)` along a row. `lanes` is a constant in all calls but a last, short one.
template <class Body>
TURNOUT_INLINE void for_vectors(Index width, Body body) {
  Index first = 0;
  for (; first + LANES <= width; first += LANES) body(first, LANES);
  if (first < width) body(first, int(width - first));
}

// ---- Lanes

template <int... LANE>
TURNOUT_INLINE Bits lane_numbers(std::integer_sequence<int, LANE...>) {
  return Bits{LANE...};
}
TURNOUT_INLINE Bits lane_numbers() { return lane_numbers(std::make_integer_sequence<int, LANES>{}); }

TURNOUT_INLINE Vec splat(float x) { return x - Vec{}; }

// `x` in the first `lanes` lanes, and `rest` in the others.
TURNOUT_INLINE Vec first_lanes(Vec x, int lanes, float rest) {
  return lanes >= LANES ? x : lane_numbers() < uint32_t(std::max(lanes, 0)) ? x : splat(rest);
}

// Lane `i` of the result is lane `Pattern::source(i)` of `a` followed by `b`.
template <class Pattern, int... LANE>
TURNOUT_INLINE Bits shuffle(Bits a, Bits b, std::integer_sequence<int, LANE...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pattern::source(LANE)...);
#else
  return __builtin_shuffle(a, b, Bits{Pattern::source(LANE)...});
#endif
}
template <class Pattern>
TURNOUT_INLINE Bits shuffle(Bits a, Bits b) {
  return shuffle<Pattern>(a, b, std::make_integer_sequence<int, LANES>{});
}

template <int DISTANCE>
struct Partner {
  static constexpr uint32_t source(int lane) { return lane ^ DISTANCE; }
};

template <int DISTANCE = LANES / 2, class Combine>
TURNOUT_INLINE float reduce(Vec x, Combine combine) {
  x = combine(x, Vec(shuffle<Partner<DISTANCE>>(Bits(x), Bits(x))));
  if constexpr (DISTANCE > 1) return reduce<DISTANCE / 2>(x, combine);
  return x[0];
}

// These give `b` if either is NaN, as the x86 instructions do.
TURNOUT_INLINE Vec larger(Vec a, Vec b) {
#if defined(__AVX512F__)
  return _mm512_max_ps(a, b);
#elif defined(__AVX2__)
  return _mm256_max_ps(a, b);
#else
  return a > b ? a : b;
#endif
}
TURNOUT_INLINE Vec smaller(Vec a, Vec b) {
#if defined(__AVX512F__)
  return _mm512_min_ps(a, b);
#elif defined(__AVX2__)
  return _mm256_min_ps(a, b);
#else
  return a < b ? a : b;
#endif
}
TURNOUT_INLINE float largest(Vec x) { return reduce(x, larger); }
TURNOUT_INLINE float sum(Vec x) {
  return reduce(x, [](Vec a, Vec b) { return a + b; });
}

// ---- Arithmetic

TURNOUT_INLINE Vec magnitude(Vec x) { return Vec(Bits(x) & 0x7FFFFFFFu); }
TURNOUT_INLINE Vec reciprocal(Vec x) { return 1.0f / x; }

TURNOUT_INLINE Vec square_root(Vec x) {
#if defined(__AVX512F__)
  return _mm512_sqrt_ps(x);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(x);
#else
  UNROLLED for (int lane = 0; lane < LANES; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
#endif
}

// Within 2e-7, by a minimax polynomial on the fraction. It is 0 from -127 down, and NaN stays NaN.
TURNOUT_INLINE Vec power_of_two(Vec x) {
  // Adding `rounder` leaves the nearest integer, with the exponent's bias, in the low bits.
  constexpr float rounder = 0x1.8p23f + 127;
  x = smaller(splat(128.0f), larger(splat(-127.0f), x));
  Vec whole = x + rounder, f = x - (whole - rounder);
  Vec high = 0.0555073375f + f * (0.00967151297f + f * 0.00132647274f);
  return (1.0f + f * (0.693146978f + f * (0.240222421f + f * high))) * Vec(Bits(whole) << 23);
}

// ---- bfloat16

TURNOUT_INLINE Bits zero_extend(Halves x) {
#if defined(__AVX512F__)
  return Bits(_mm512_cvtepu16_epi32(__m256i(x)));
#elif defined(__AVX2__)
  return Bits(_mm256_cvtepu16_epi32(__m128i(x)));
#else
  return __builtin_convertvector(x, Bits);
#endif
}

// Rounds to nearest, ties to even.
TURNOUT_INLINE Halves narrow(Vec x) {
#ifdef __AVX512BF16__
  return Halves(_mm512_cvtneps_pbh(x));
#else
  Bits bits = Bits(x), rounded = (bits + 0x7FFFu + ((bits >> 16) & 1u)) >> 16;
  return __builtin_convertvector(x == x ? rounded : Bits{} + 0x7FC0u, Halves);
#endif
}
TURNOUT_INLINE Vec widen(Halves x) { return Vec(zero_extend(x) << 16); }

// ---- Memory. Nothing past `lanes` elements is touched, and the lanes past them load as zero.

template <class V>
TURNOUT_INLINE V read(const void* from, int bytes = sizeof(V)) {
  V x{};
  if (bytes == sizeof(V)) return std::memcpy(&x, from, sizeof(V)), x;
#ifdef __AVX512F__
  if constexpr (sizeof(V) == 64) return V(_mm512_maskz_loadu_epi8((1ull << bytes) - 1, from));
  if constexpr (sizeof(V) == 32) return V(_mm256_maskz_loadu_epi8((1u << bytes) - 1, from));
#endif
  V part{};
  return std::memcpy(&part, from, bytes), part;
}

template <class V>
TURNOUT_INLINE void write(void* to, V x, int bytes = sizeof(V)) {
  if (bytes == sizeof(V)) return void(std::memcpy(to, &x, sizeof(V)));
#ifdef __AVX512F__
  if constexpr (sizeof(V) == 64) return _mm512_mask_storeu_epi8(to, (1ull << bytes) - 1, __m512i(x));
  if constexpr (sizeof(V) == 32) return _mm256_mask_storeu_epi8(to, (1u << bytes) - 1, __m256i(x));
#endif
  V part = x;
  std::memcpy(to, &part, bytes);
}

TURNOUT_INLINE Vec load(const float* from, int lanes = LANES) { return read<Vec>(from, 4 * lanes); }
TURNOUT_INLINE Vec load(const BFloat16* from, int lanes = LANES) { return widen(read<Halves>(from, 2 * lanes)); }
TURNOUT_INLINE void store(float* to, Vec x, int lanes = LANES) { write(to, x, 4 * lanes); }
TURNOUT_INLINE void store(BFloat16* to, Vec x, int lanes = LANES) { write(to, narrow(x), 2 * lanes); }

// The elements of an fp32 or a bf16 tensor, or of none. The address's lowest bit is set for bf16.
// Precision policies mix dtypes freely, and a branch that always goes one way costs less than a copy of
// each kernel for each mixture would take to compile.
struct Floats {
  uintptr_t tagged = 0;

  static Floats of(const float* data) { return {uintptr_t(data)}; }
  explicit operator bool() const { return tagged > 1; }
  bool is_bf16() const { return tagged & 1; }
  int element_size() const { return is_bf16() ? 2 : 4; }
  template <class T>
  T* as() const {
    return reinterpret_cast<T*>(tagged & ~uintptr_t(1));
  }
  Floats operator+(Index elements) const { return {*this ? tagged + elements * element_size() : 0}; }

  TURNOUT_INLINE Vec load(Index at, int lanes = LANES) const {
    return is_bf16() ? ::load(as<BFloat16>() + at, lanes) : ::load(as<float>() + at, lanes);
  }
  TURNOUT_INLINE void store(Index at, Vec x, int lanes = LANES) const {
    is_bf16() ? ::store(as<BFloat16>() + at, x, lanes) : ::store(as<float>() + at, x, lanes);
  }
  // `x` as it would be after a store and a load.
  TURNOUT_INLINE Vec rounded(Vec x) const { return is_bf16() ? widen(narrow(x)) : x; }
};

inline void convert(Floats from, Floats to, Index count) {
  for_vectors(count, [&](Index i, int lanes) TURNOUT_LAMBDA { to.store(i, from.load(i, lanes), lanes); });
}
