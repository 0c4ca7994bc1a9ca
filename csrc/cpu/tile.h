// The one matmul that all kernels use: a few rows of a left matrix times a packed right matrix.
//
// The depth is counted in 32-bit words, each one fp32 value or two neighbouring bf16 values. That is what the
// bf16 dot-product instructions take, so both dtypes and all instruction sets share one layout.
#pragma once
#include "vector.h"

using Word = uint32_t;
template <class T>
constexpr int PER_WORD = sizeof(Word) / sizeof(T);

// A tile's sums fill the registers: 24 of 32, or 12 of 16.
constexpr int TILE_ROWS = 6;
#if defined(__aarch64__)
constexpr int TILE_VECTORS = 4;
#else
constexpr int TILE_VECTORS = LANES == 16 ? 4 : 2;
#endif
constexpr int PANEL = TILE_VECTORS * LANES;

// Words in any layout. Strides are in bytes.
struct Left {
  const void* data;
  Index row_stride, word_stride;

  Left at(Index row, Index word) const {
    return {static_cast<const char*>(data) + row * row_stride + word * word_stride, row_stride, word_stride};
  }
};

// Panels of PANEL columns, each `words` deep, with a word's columns side by side. Padding is zero.
struct Right {
  const Word* data;
  Index words;

  // `column` must start a panel.
  Right at(Index word, Index column) const { return {data + column * words + word * PANEL, words}; }
};

// Where a product goes: `data = start + product`. A `start_stride` of 0 adds a bias.
struct Target {
  Floats data;
  Index stride;
  Floats start{};
  Index start_stride = 0;

  static Target set(float* data, Index stride) { return {Floats::of(data), stride}; }
  static Target add(Floats data, Index stride) { return {data, stride, data, stride}; }
  static Target add(float* data, Index stride) { return add(Floats::of(data), stride); }
  Target at(Index row, Index column) const {
    return {data + (row * stride + column), stride, start + (row * start_stride + column), start_stride};
  }
};

// Memory that will be needed soon. A product fetches it a little at a time, behind its arithmetic, as far as it gets.
struct Ahead {
  static constexpr Index MOST = 64;
  struct {
    const char *at, *end;
  } spans[MOST];
  Index next = 0, count = 0;

  void add(const void* data, Index stride, Index rows, Index bytes) {
    for (const char* row = static_cast<const char*>(data); rows-- > 0 && count < MOST; row += stride) {
      spans[count++] = {row, row + bytes};
    }
  }
  TURNOUT_INLINE void fetch() {
    constexpr int BYTES = 16 * LANES;
    if (next == count) return;
    auto& span = spans[next];
    UNROLLED for (int line = 0; line < BYTES; line += 64) __builtin_prefetch(span.at + line, 0, 2);
    next += (span.at += BYTES) >= span.end;
  }
};

// (rows, words) times (words, columns), summed in fp32, for at most TILE_ROWS rows.
template <class T>
void multiply(Index rows, Index columns, Index words, const Left& left, const Right& right, const Target& target,
              Ahead* ahead = nullptr);

// Packs a (depth, columns) matrix whose columns are adjacent in memory, in panels of WIDTH columns.
template <class T, int WIDTH = PANEL>
Right pack(const T* from, Index stride, Index depth, Index columns, Word* to);

// The same for a matrix that is stored as its transpose, (columns, depth).
template <class T>
Right pack_transposed(const T* from, Index stride, Index depth, Index columns, Word* to);

// A left matrix that is stored as its transpose is packed like a right one, in panels of whole tiles.
constexpr int LEFT_PANEL = 3 * LANES;
static_assert(LEFT_PANEL % TILE_ROWS == 0);

// Copies (rows, depth) to rows of whole words, so that an odd bf16 depth ends in a zero.
template <class T>
Left copy_rows(const T* from, Index stride, Index rows, Index depth, Word* to) {
  Index words = divide_up(depth, PER_WORD<T>);
  for (Index row = 0; row < rows; ++row) {
    to[row * words + words - 1] = 0;
    std::memcpy(to + row * words, from + row * stride, depth * sizeof(T));
  }
  return {to, words * Index(sizeof(Word)), sizeof(Word)};
}

// The words of values that are neighbours in depth.
TURNOUT_INLINE Bits to_words(const Vec (&x)[1]) { return Bits(x[0]); }
TURNOUT_INLINE Bits to_words(const Vec (&x)[2]) { return zero_extend(narrow(x[0])) | zero_extend(narrow(x[1])) << 16; }
