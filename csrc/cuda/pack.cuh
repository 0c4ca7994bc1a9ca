// Reading and writing N neighbouring elements of any dtype, in accesses of up to 16 bytes.
//
// A kernel is a template that is instantiated for the very arguments that Python launches it with. An optional
// tensor that was left out arrives as a pointer to `Absent`, which reads as zero and ignores writes.
#pragma once
#include "convert.cuh"

using Index = long long;

struct Absent {};

template <class Pointer>
constexpr bool points_to_data = true;
template <>
constexpr bool points_to_data<Absent*> = false;
template <>
constexpr bool points_to_data<const Absent*> = false;

#define GIVEN(pointer) points_to_data<decltype(pointer)>

// A loop that is always unrolled, so that the arrays that it indexes stay in registers.
#define UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)

// 16-bit elements stay paired until they are used, which halves the registers that they take.
template <class T, int N>
struct alignas(2 * N) Pack {
  unsigned pairs[N / 2];
  TURNOUT_INLINE float operator[](int i) const { return widen(T{}, pairs[i / 2], i % 2); }
  TURNOUT_INLINE void set(const float* values) {
    UNROLLED(i, N / 2) pairs[i] = narrow(T{}, values[2 * i], values[2 * i + 1]);
  }
};

template <class T>
  requires(sizeof(T) == 2)
struct Pack<T, 1> {
  unsigned short bits;
  TURNOUT_INLINE float operator[](int) const { return widen(T{}, bits, 0); }
  TURNOUT_INLINE void set(const float* values) { bits = narrow(T{}, values[0], 0.0f); }
};

template <int N>
struct alignas(N < 4 ? 4 * N : 16) Pack<float, N> {
  float elements[N];
  TURNOUT_INLINE float operator[](int i) const { return elements[i]; }
  TURNOUT_INLINE void set(const float* values) { UNROLLED(i, N) elements[i] = values[i]; }
};

template <int N>
struct Pack<Absent, N> {
  // Adding this zero, unlike the positive one, changes nothing, so the compiler drops the addition.
  TURNOUT_INLINE float operator[](int) const { return -0.0f; }
  TURNOUT_INLINE void set(const float*) {}
};

template <int N, class T>
TURNOUT_INLINE Pack<T, N> load(const T* tensor, Index at) {
  if constexpr (GIVEN(tensor)) return *reinterpret_cast<const Pack<T, N>*>(tensor + at);
  else return {};
}

// Returns what was stored, which is `values` rounded to the tensor's dtype.
template <int N, class T>
TURNOUT_INLINE Pack<T, N> store(T* tensor, Index at, const float (&values)[N]) {
  Pack<T, N> pack;
  pack.set(values);
  if constexpr (GIVEN(tensor)) *reinterpret_cast<Pack<T, N>*>(tensor + at) = pack;
  return pack;
}

TURNOUT_INLINE void store(auto* tensor, Index at, float value) {
  const float values[] = {value};
  store(tensor, at, values);
}

// What `load<N>` gives for a tensor.
#define PACK_OF(tensor, N) decltype(load<N>(tensor, 0))
