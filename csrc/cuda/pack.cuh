// Reading and writing N neighbouring elements of any dtype, in accesses of up to 16 bytes.
//
// A kernel is a template that is instantiated for the very arguments that Python launches it with. An optional
// tensor that was left out arrives as a pointer to `Absent`, which reads as zero and ignores writes.
#pragma once
#include "convert.cuh"

using Index = long long;

struct Absent {};

#define NONE static_cast<Absent*>(nullptr)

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

// 8-bit elements are only ever written or moved.
template <class T, int N>
  requires(sizeof(T) == 1 && N >= 4)
struct alignas(N) Pack<T, N> {
  unsigned quads[N / 4];
  TURNOUT_INLINE void set(const float* values) {
    UNROLLED(i, N / 4) {
      const float* four = values + 4 * i;
      quads[i] = __byte_perm(narrow(T{}, four[0], four[1]), narrow(T{}, four[2], four[3]), 0x5410);
    }
  }
};

template <class T, int N>
  requires(sizeof(T) == 1 && N < 4)
struct alignas(N) Pack<T, N> {
  unsigned char bytes[N];
  TURNOUT_INLINE void set(const float* values) { UNROLLED(i, N) bytes[i] = narrow(T{}, values[i], 0.0f); }
};

template <class T, int N>
  requires(sizeof(T) == 4)
struct alignas(N < 4 ? 4 * N : 16) Pack<T, N> {
  T elements[N];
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

template <class T, int N>
TURNOUT_INLINE Pack<T, N> packed(const float (&values)[N]) {
  Pack<T, N> pack;
  pack.set(values);
  return pack;
}

// `values` as a tensor of this dtype would hold them.
template <class T, int N>
TURNOUT_INLINE Pack<T, N> rounded_like(const T*, const float (&values)[N]) {
  return packed<T>(values);
}

template <class T, int N>
TURNOUT_INLINE void write(T* address, const Pack<T, N>& pack) {
  if constexpr (sizeof(T) == 2 && N == 8) write_word(address, pack.pairs);
  else *reinterpret_cast<Pack<T, N>*>(address) = pack;
}

// Returns what was stored, which is `values` rounded to the tensor's dtype.
template <int N, class T>
TURNOUT_INLINE Pack<T, N> store(T* tensor, Index at, const float (&values)[N]) {
  const auto pack = packed<T>(values);
  if constexpr (GIVEN(tensor)) write(tensor + at, pack);
  return pack;
}

TURNOUT_INLINE void store(auto* tensor, Index at, float value) {
  const float values[] = {value};
  store(tensor, at, values);
}

// What `load<N>` gives for a tensor.
#define PACK_OF(tensor, N) decltype(load<N>(tensor, 0))
