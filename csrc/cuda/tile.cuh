// A way through a (rows, WIDTH) tensor in square tiles, so that a kernel can write an 8-bit result and its transpose
// at once. The 8-bit matmuls need both, because they take only operands that are dense along the summed axis.
//
// A thread works on 4 rows of 8 columns at a time. It transposes those in its registers, and the block gathers them
// in shared memory until it can write a whole cache line of each column.
#pragma once
#include "scaling.cuh"

constexpr int SIDE = 128, TALL = 4, WIDE = 8, ACROSS = SIDE / WIDE;

template <class T>
union Elements {
  Pack<T, WIDE> pack;
  T at[WIDE];
};

// The first `count` of WIDE elements, and zeros after them. With ALIGNED, that is all of them or none.
template <bool ALIGNED, class T>
TURNOUT_INLINE Pack<T, WIDE> load_some(const T* tensor, Index at, Index count) {
  if constexpr (ALIGNED || !GIVEN(tensor)) {
    return count > 0 ? load<WIDE>(tensor, at) : Pack<T, WIDE>{};
  } else {
    Elements<T> some = {};
    UNROLLED(i, WIDE) if (i < count) some.at[i] = tensor[at + i];
    return some.pack;
  }
}

template <bool ALIGNED, class T>
TURNOUT_INLINE void store_some(T* tensor, Index at, Index count, const auto& pack) {
  if constexpr (GIVEN(tensor) && ALIGNED) {
    if (count > 0) *reinterpret_cast<Pack<T, WIDE>*>(tensor + at) = pack;
  } else if constexpr (GIVEN(tensor)) {
    const Elements<T> some = {pack};
    UNROLLED(i, WIDE) if (i < count) tensor[at + i] = some.at[i];
  }
}

// ALIGNED says that both sizes are multiples of WIDE, and that each tensor starts on a word.
template <int THREADS, int WIDTH, bool ALIGNED>
struct Tile {
  static constexpr int TILES = (WIDTH + SIDE - 1) / SIDE, STEP = THREADS / ACROSS * TALL;
  // Neighbouring blocks go down a band of tiles before they go across, so both layouts get long runs of addresses.
  static constexpr unsigned BAND = 8;

  const Index rows;
  const unsigned band = blockIdx.x / (BAND * TILES) * BAND, within = blockIdx.x % (BAND * TILES);
  const unsigned height = gridDim.x / TILES - band < BAND ? gridDim.x / TILES - band : BAND;
  const Index top = Index(band + within % height) * SIDE;
  const int left = within / height * SIDE, column = left + threadIdx.x % ACROSS * WIDE;

  // Outside the tensor, loads give zeros and stores do nothing.
  TURNOUT_INLINE auto load(const auto* tensor, Index row) const {
    return load_some<ALIGNED>(tensor, row * WIDTH + column, row < rows ? WIDTH - column : 0);
  }
  TURNOUT_INLINE void store(auto* tensor, Index row, const auto& pack) const {
    store_some<ALIGNED>(tensor, row * WIDTH + column, row < rows ? WIDTH - column : 0, pack);
  }

  // TALL rows are read before any is computed. Both functions get (r, row), and `compute` gives each output that row.
  TURNOUT_INLINE void each(auto read, auto compute, auto&... outputs) const {
#pragma unroll 1
    for (int first = threadIdx.x / ACROSS * TALL; first < SIDE; first += STEP) {
      UNROLLED(r, TALL) read(r, top + first + r);
      UNROLLED(r, TALL) compute(r, top + first + r);
      (outputs.stage(first / TALL), ...);
    }
    __syncthreads();  // The tile is whole.
    (write_transposed(outputs.transposed, outputs.staged), ...);
    (raise_peak<THREADS>(outputs.peak, outputs.most), ...);
  }

  template <class Byte>
  TURNOUT_INLINE void write_transposed(Byte* transposed, const auto& staged) const {
    const int down = threadIdx.x % ACROSS * WIDE;
    UNROLLED(n, SIDE * ACROSS / THREADS) {
      const int across = n * (THREADS / ACROSS) + threadIdx.x / ACROSS;
      const Index at = (left + across) * rows + top + down, count = left + across < WIDTH ? rows - top - down : 0;
      store_some<ALIGNED>(transposed, at, count, staged.template pair<Byte>(across, down / TALL));
    }
  }
};

// A tile's columns, as words of TALL rows. Each thread's columns have their words in another order, so that a warp's
// accesses fall in different banks.
struct Staged {
  alignas(8) unsigned words[SIDE][SIDE / TALL];
  TURNOUT_INLINE unsigned& word(int column, int index) { return words[column][index ^ column / WIDE * 2]; }
  template <class Byte>
  TURNOUT_INLINE auto pair(int column, int index) const {
    return *reinterpret_cast<const Pack<Byte, WIDE>*>(&words[column][index ^ column / WIDE * 2]);
  }
};

template <class First, class Second>
struct FirstGiven {
  using Type = First;
};
template <class Second>
struct FirstGiven<Absent, Second> {
  using Type = Second;
};

// One 8-bit result of a kernel. Either layout may be left out, and so may the peak.
template <class Over, class Values, class Transposed, class Peak>
struct Output {
  using Byte = typename FirstGiven<Values, Transposed>::Type;
  const Over& tile;
  Staged& staged;
  Values* values;
  Transposed* transposed;
  Peak* peak;
  float most = 0.0f;
  Pack<Byte, WIDE> rows[TALL];

  TURNOUT_INLINE void put(int r, Index row, const Pack<Byte, WIDE>& bytes) { tile.store(values, row, rows[r] = bytes); }

  TURNOUT_INLINE void put(int r, Index row, const auto& pack, float inverse) {
    float real[WIDE];
    UNROLLED(i, WIDE) real[i] = pack[i];
    rescale(real, inverse, most);
    put(r, row, packed<Byte>(real));
  }

  TURNOUT_INLINE void stage(int index) {
    if constexpr (GIVEN(transposed)) {
      UNROLLED(quad, WIDE / 4) UNROLLED(half, 2) {
        // Bytes of two rows are interleaved, and then pairs of bytes of all four.
        const unsigned upper = __byte_perm(rows[0].quads[quad], rows[1].quads[quad], half ? 0x7362 : 0x5140);
        const unsigned lower = __byte_perm(rows[2].quads[quad], rows[3].quads[quad], half ? 0x7362 : 0x5140);
        const int column = threadIdx.x % ACROSS * WIDE + 4 * quad + 2 * half;
        staged.word(column, index) = __byte_perm(upper, lower, 0x5410);
        staged.word(column + 1, index) = __byte_perm(upper, lower, 0x7632);
      }
    }
  }
};

// Each of a kernel's outputs has its own NUMBER, and so its own shared memory.
template <int NUMBER = 0, class Over, class Values, class Transposed, class Peak>
TURNOUT_INLINE auto output(const Over& tile, Values* values, Transposed* transposed, Peak* peak) {
  __shared__ Staged staged;
  return Output<Over, Values, Transposed, Peak>{tile, staged, values, transposed, peak};
}
