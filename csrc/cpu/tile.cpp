#include "tile.h"

#include <array>

namespace {

// ---- What differs between instruction sets: adding the products of two vectors of words to fp32 sums.

#if defined(__AVX512BF16__)
constexpr int BF16_STEPS = 1;
TURNOUT_INLINE Vec dot_pairs(Vec sums, Bits a, Bits b, int) { return _mm512_dpbf16_ps(sums, __m512bh(a), __m512bh(b)); }
#elif defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
constexpr int BF16_STEPS = 1;
TURNOUT_INLINE Vec dot_pairs(Vec sums, Bits a, Bits b, int) {
  return vbfdotq_f32(sums, bfloat16x8_t(a), bfloat16x8_t(b));
}
#else
// One half of the words in each step, because there are no registers for both.
constexpr int BF16_STEPS = 2;
TURNOUT_INLINE Vec dot_pairs(Vec sums, Bits a, Bits b, int step) {
  return step ? sums + Vec(a & 0xFFFF0000u) * Vec(b & 0xFFFF0000u) : sums + Vec(a << 16) * Vec(b << 16);
}
#endif

// ---- The tile

template <class T, int ROWS, int VECTORS>
TURNOUT_INLINE void add_word(Vec (&sums)[ROWS][VECTORS], Left left, const Word* right) {
  UNROLLED for (int step = 0; step < (PER_WORD<T> == 1 ? 1 : BF16_STEPS); ++step) {
    if (step) asm("" : "+r"(right), "+r"(left.data));  // Load again, rather than keep the words in registers.
    Bits b[VECTORS];
    UNROLLED for (int v = 0; v < VECTORS; ++v) b[v] = read<Bits>(right + v * LANES);
    UNROLLED for (int row = 0; row < ROWS; ++row) {
      Bits a = Bits{} + read<Word>(left.at(row, 0).data);
      UNROLLED for (int v = 0; v < VECTORS; ++v) {
        Vec& total = sums[row][v];
        total = PER_WORD<T> == 1 ? total + Vec(a) * Vec(b[v]) : dot_pairs(total, a, b[v], step);
      }
    }
  }
}

// Tiles of whole vectors, side by side, from `column` up to `end`.
template <class T, int ROWS, int VECTORS>
void tile(Index column, Index end, Index words, const Left& left_rows, const Right& panels, const Target& target,
          Ahead* ahead) {
  constexpr Index WORDS_PER_FETCH = 16;
  for (; column < end; column += PANEL) {
    Vec sums[ROWS][VECTORS];
    UNROLLED for (auto& row : sums) UNROLLED for (Vec& x : row) x = Vec{};
    auto each = [&](auto* line, Index stride, auto body) TURNOUT_LAMBDA {
      UNROLLED for (int row = 0; row < ROWS; ++row, line += stride) {
        asm("" : "+r"(line));  // Step from row to row, rather than work out and spill every address first.
        UNROLLED for (int v = 0; v < VECTORS; ++v) body(sums[row][v], line + v * LANES);
      }
    };

    Left left = left_rows;
    const Word* right = panels.at(0, column).data;
    for (Index rest = words; rest > 0; rest -= WORDS_PER_FETCH) {
      if (ahead) ahead->fetch();
      const Word* stop = right + std::min(rest, WORDS_PER_FETCH) * PANEL;
      do {
        add_word<T>(sums, left, right);
        left = left.at(0, 1);
      } while ((right += PANEL) != stop);
    }

    auto start_from = [&](auto* data) TURNOUT_LAMBDA {
      each(data + column, target.start_stride, [](Vec& x, auto* from) TURNOUT_LAMBDA { x += load(from); });
    };
    if (target.start) {
      PER_WORD<T> == 2 && target.start.is_bf16() ? start_from(target.start.as<BFloat16>())
                                                 : start_from(target.start.as<float>());
    }
    auto store_as = [&](auto* data) TURNOUT_LAMBDA {
      each(data + column, target.stride, [](Vec& x, auto* to) TURNOUT_LAMBDA { store(to, x); });
    };
    PER_WORD<T> == 2 && target.data.is_bf16() ? store_as(target.data.as<BFloat16>())
                                              : store_as(target.data.as<float>());
  }
}

template <class T, int... SIZE>
constexpr auto tiles_of_every_size(std::integer_sequence<int, SIZE...>) {
  return std::array{&tile<T, SIZE / TILE_VECTORS + 1, SIZE % TILE_VECTORS + 1>...};
}

// ---- Transposing a square of words, by exchanging ever larger blocks between its rows.

template <int SIZE, int HALF>
struct Exchange {
  static constexpr uint32_t source(int lane) { return (lane & SIZE ? LANES + lane - SIZE : lane) + HALF * SIZE; }
};

// Within each four lanes, one half of the first vector's alternates with that half of the second's.
template <int HALF>
struct Interleave {
  static constexpr uint32_t source(int lane) { return lane / 4 * 4 + 2 * HALF + lane % 4 / 2 + lane % 2 * LANES; }
};

template <int SIZE>
TURNOUT_INLINE void exchange_blocks(Bits (&rows)[LANES]) {
  if constexpr (SIZE < LANES) {
    UNROLLED for (int row = 0; row < LANES; ++row) {
      if (row & SIZE) continue;
      Bits a = rows[row], b = rows[row + SIZE];
      rows[row] = shuffle<Exchange<SIZE, 0>>(a, b), rows[row + SIZE] = shuffle<Exchange<SIZE, 1>>(a, b);
    }
    exchange_blocks<2 * SIZE>(rows);
  }
}

TURNOUT_INLINE void transpose(Bits (&rows)[LANES]) {
  UNROLLED for (int round = 0; round < 2; ++round) {
    UNROLLED for (int row = 0; row < LANES; row += 4) {
      Bits a = rows[row], b = rows[row + 1], c = rows[row + 2], d = rows[row + 3];
      rows[row] = shuffle<Interleave<0>>(a, c), rows[row + 1] = shuffle<Interleave<1>>(a, c);
      rows[row + 2] = shuffle<Interleave<0>>(b, d), rows[row + 3] = shuffle<Interleave<1>>(b, d);
    }
  }
  exchange_blocks<4>(rows);
}

TURNOUT_INLINE Bits words_down(const float* from, Index, bool, int lanes) { return Bits(load(from, lanes)); }
TURNOUT_INLINE Bits words_down(const BFloat16* from, Index stride, bool whole, int lanes) {
  Bits low = zero_extend(read<Halves>(from, 2 * lanes));
  return whole ? low | zero_extend(read<Halves>(from + stride, 2 * lanes)) << 16 : low;
}

}  // namespace

template <class T>
void multiply(Index rows, Index columns, Index words, const Left& left, const Right& right, const Target& target,
              Ahead* ahead) {
  static constexpr auto tiles = tiles_of_every_size<T>(std::make_integer_sequence<int, TILE_ROWS * TILE_VECTORS>{});
  const auto* by_width = &tiles[(rows - 1) * TILE_VECTORS];
  Index whole = round_down(columns, PANEL), rest = columns - whole;
  if (whole) by_width[TILE_VECTORS - 1](0, whole, words, left, right, target, ahead);
  if (!rest) return;
  auto last = by_width[(rest - 1) / LANES];
  if (rest % LANES == 0) return last(whole, columns, words, left, right, target, ahead);
  alignas(64) float ragged[TILE_ROWS * PANEL];
  last(0, rest, words, left, right.at(0, whole), Target::set(ragged, PANEL), ahead);
  for (Index row = 0; row < rows; ++row) {
    Target line = target.at(row, whole);
    for_vectors(rest, [&](Index i, int lanes) TURNOUT_LAMBDA {
      line.data.store(i, load(ragged + row * PANEL + i) + (line.start ? line.start.load(i, lanes) : Vec{}), lanes);
    });
  }
}

template <class T, int WIDTH>
Right pack(const T* from, Index stride, Index depth, Index columns, Word* to) {
  // A few rows at a time: reads then run along rows, and writes fill whole cache lines of each panel.
  constexpr Index WORDS_AT_ONCE = 8 / PER_WORD<T>;
  Index words = divide_up(depth, PER_WORD<T>);
  for (Index first = 0; first < words; first += WORDS_AT_ONCE) {
    for (Index column = 0; column < columns; column += WIDTH) {
      for (Index word = first; word < std::min(first + WORDS_AT_ONCE, words); ++word) {
        const T* source = from + word * PER_WORD<T> * stride + column;
        Word* line = to + column * words + word * WIDTH;
        bool whole = (word + 1) * PER_WORD<T> <= depth;
        auto copy = [&](Index i, int lanes)
                        TURNOUT_LAMBDA { write(line + i, words_down(source + i, stride, whole, lanes)); };
        if (column + WIDTH <= columns) {
          UNROLLED for (int i = 0; i < WIDTH; i += LANES) copy(i, LANES);
        } else {
          for_vectors(columns - column, copy);
        }
      }
    }
  }
  return {to, words};
}

template <class T>
Right pack_transposed(const T* from, Index stride, Index depth, Index columns, Word* to) {
  Index words = divide_up(depth, PER_WORD<T>);
  for (Index column = 0; column < columns; column += LANES) {
    Word* panel = to + round_down(column, PANEL) * words + column % PANEL;
    for (Index word = 0; word < words; word += LANES) {
      const T* source = from + column * stride + word * PER_WORD<T>;
      Index bytes = std::min<Index>(sizeof(Bits), (depth - word * PER_WORD<T>)*sizeof(T));
      Bits square[LANES];
      if (column + LANES <= columns && bytes == sizeof(Bits)) {
        UNROLLED for (int i = 0; i < LANES; ++i) square[i] = read<Bits>(source + i * stride);
      } else {
        UNROLLED for (int i = 0; i < LANES; ++i) square[i] =
            column + i < columns ? read<Bits>(source + i * stride, bytes) : Bits{};
      }
      transpose(square);
      UNROLLED for (int i = 0; i < LANES; ++i) {
        if (word + i < words) write(panel + (word + i) * PANEL, square[i]);
      }
    }
  }
  return {to, words};
}

#define INSTANTIATE(T)                                                                              \
  template void multiply<T>(Index, Index, Index, const Left&, const Right&, const Target&, Ahead*); \
  template Right pack<T, PANEL>(const T*, Index, Index, Index, Word*);                              \
  template Right pack<T, LEFT_PANEL>(const T*, Index, Index, Index, Word*);                         \
  template Right pack_transposed<T>(const T*, Index, Index, Index, Word*);
INSTANTIATE(float)
INSTANTIATE(BFloat16)
