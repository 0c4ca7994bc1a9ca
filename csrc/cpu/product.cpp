// Whole matrix products. Each thread takes a rectangle of the output, packs a block of the right matrix that
// fits its L2 cache, and streams the left matrix's rows past it.
#include "runtime.h"
#include "tile.h"

namespace {

// One of the strides is 1.
struct Matrix {
  Floats data;
  Index row_stride, column_stride;

  template <class T>
  const T* at(Index row, Index column) const {
    return data.as<T>() + row * row_stride + column * column_stride;
  }
};

// `out = left @ right + bias`, or `out += left @ right` in fp32. `out` is contiguous.
struct Product {
  Matrix left, right;
  Floats bias, out;
  Index rows, columns, depth, accumulate;
};

Index env(const char* n, Index d) { auto v = getenv(n); return v ? atol(v) : d; }
// Processors with AVX-512 have at least 1 MiB of L2 cache, and others at least half of that.
const Index BLOCK_WORDS = env("BW", (LANES == 16 ? 384 : 192)) * 1024 / sizeof(Word);
const Index MOST_WORDS = env("KC", 384);
// These bound the packed left matrix and the partial sums that a thread holds.
const Index MOST_ROWS = env("MC", 2064), MOST_COLUMNS = env("NC", 1024);
const Index PF = env("PF", 1), CA = env("CA", 12);

// The size of the fewest equal pieces of at most `most`, in multiples of `unit`.
Index piece(Index total, Index most, Index unit) { return round_up(divide_up(total, divide_up(total, most)), unit); }

TURNOUT_INLINE void prefetch(const void* data, Index bytes) {
  for (Index at = 0; at < bytes; at += 64) __builtin_prefetch(static_cast<const char*>(data) + at, 0, 2);
}

template <class T>
void rectangle(const Product& p, Index top, Index rows, Index first, Index columns) {
  static thread_local Scratch left_memory, right_memory, sum_memory, bias_memory;
  Index most_words = piece(divide_up(p.depth, PER_WORD<T>), MOST_WORDS, LANES), step = most_words * PER_WORD<T>;
  Index width = piece(columns, round_down(BLOCK_WORDS / most_words, PANEL), PANEL);
  Word* packed_right = right_memory.take<Word>(most_words * width);

  Target whole{p.out + (top * p.columns + first), p.columns};
  if (p.accumulate) whole = Target::add(whole.data.as<float>(), p.columns);
  if (p.bias) {
    whole.start = bias_memory.take<float>(columns);
    convert(p.bias + first, Floats::of(whole.start), columns);
  }
  // Sums stay in fp32 until the last block of the depth.
  Target partial = whole;
  if (p.out.is_bf16() && p.depth > step) partial = Target::set(sum_memory.take<float>(rows * columns), columns);

  for (Index k = 0; k < p.depth; k += step) {
    Index depth = std::min(step, p.depth - k), words = divide_up(depth, PER_WORD<T>);
    Target target = k + step < p.depth ? partial : whole;
    target.start = k ? partial.data.as<float>() : whole.start;
    target.start_stride = k ? partial.stride : whole.start_stride;

    const T* source = p.left.at<T>(top, k);
    Left left{source, p.left.row_stride * Index(sizeof(T)), sizeof(Word)};
    bool transposed = p.left.column_stride != 1;
    if (transposed) {
      Word* packed = left_memory.take<Word>(round_up(rows, LEFT_PANEL) * words);
      left = {pack<T, LEFT_PANEL>(source, p.left.column_stride, depth, rows, packed).data, sizeof(Word), LEFT_PANEL * sizeof(Word)};
    } else if (depth % PER_WORD<T>) {
      left = copy_rows(source, p.left.row_stride, rows, depth, left_memory.take<Word>(rows * words));
    }
    auto strip = [&](Index row) { return transposed ? left.at(row % LEFT_PANEL, row / LEFT_PANEL * words) : left.at(row, 0); };

    for (Index column = 0; column < columns; column += width) {
      Index count = std::min(width, columns - column);
      const T* block = p.right.at<T>(k, first + column);
      Right right = p.right.column_stride == 1 ? pack(block, p.right.row_stride, depth, count, packed_right)
                                               : pack_transposed(block, p.right.column_stride, depth, count, packed_right);
      for (Index row = 0; row < rows; row += TILE_ROWS) {
        Index height = std::min<Index>(TILE_ROWS, rows - row);
        Index panels = divide_up(count, PANEL), share = round_up(divide_up(words * 4, panels), 64);
        for (Index panel = 0; panel < panels; ++panel) {
          Target to = target.at(row, column + panel * PANEL);
          if (PF & 1 && panel * share < words * 4) {
            for (Index r = 0; r < TILE_ROWS; ++r) {
              const char* next = transposed ? (const char*)left.data + (row + LEFT_PANEL + r) * words * 4 : (const char*)left.at(row + TILE_ROWS + r, 0).data;
              prefetch(next + panel * share, share);
            }
          }
          if (PF & 2) {
            for (Index r = 0; r < TILE_ROWS; ++r) {
              Target line = to.at(r, 0);
              prefetch(line.data.as<char>(), PANEL * line.data.element_size());
            }
          }
          multiply<T>(height, std::min<Index>(PANEL, count - panel * PANEL), words, strip(row), right.at(0, panel * PANEL), to);
        }
      }
    }
  }
}

// Generation multiplies a row or two by a whole weight. That is a matter of reading the weight once, unpacked.
constexpr Index FEW_ROWS = 4;

template <class T>
void dot_products(const Product& p, Index begin, Index end) {
  constexpr int TOGETHER = 4;
  for (Index column = begin; column < end; column += TOGETHER) {
    const T* right[TOGETHER];
    for (int c = 0; c < TOGETHER; ++c) right[c] = p.right.at<T>(0, std::min(column + c, end - 1));
    int count = std::min<Index>(TOGETHER, end - column);
    for (Index row = 0; row < p.rows; ++row) {
      const T* left = p.left.at<T>(row, 0);
      Vec sums[TOGETHER] = {};
      for_vectors(p.depth, [&](Index k, int lanes) TURNOUT_LAMBDA {
        UNROLLED for (int c = 0; c < TOGETHER; ++c) {
          __builtin_prefetch(right[c] + TOGETHER * p.right.column_stride + k);
          sums[c] += load(left + k, lanes) * load(right[c] + k, lanes);
        }
      });
      Index at = row * p.columns + column;
      Vec out = p.accumulate ? p.out.load(at, count) : p.bias ? p.bias.load(column, count) : Vec{};
      UNROLLED for (int c = 0; c < TOGETHER; ++c) out[c] += sum(sums[c]);
      p.out.store(at, out, count);
    }
  }
}

void product(const Product& p) {
  if (!p.rows || !p.columns) return;
  if (!p.depth || (p.rows <= FEW_ROWS && p.left.column_stride == 1 && p.right.row_stride == 1)) {
    auto run = p.left.data.is_bf16() ? dot_products<BFloat16> : dot_products<float>;
    return parallel_rows(p.columns, p.depth + 1, [&](Index begin, Index end) { run(p, begin, end); });
  }
  // Of the grids with a rectangle for each thread, take the one whose rectangles cost least. Fetching a row or
  // a column costs about as much as multiplying it by a dozen others.
  Index threads = std::min(thread_count(), divide_up(std::max<Index>(p.rows, 16) * p.columns * p.depth, 1 << 18));
  Index height = 0, width = 0, least = std::numeric_limits<Index>::max();
  for (Index down = 1; down <= threads; ++down) {
    Index across = threads / down;
    Index h = round_up(divide_up(p.rows, down * divide_up(p.rows, down * MOST_ROWS)), 2);
    Index w = round_up(divide_up(p.columns, across * divide_up(p.columns, across * MOST_COLUMNS)), LANES);
    Index cost = divide_up(divide_up(p.rows, h) * divide_up(p.columns, w), threads) * (h * w + CA * h + 16 * w);
    if (cost <= least) least = cost, height = h, width = w;
  }
  Index across = divide_up(p.columns, width);
  auto run = p.left.data.is_bf16() ? rectangle<BFloat16> : rectangle<float>;
  parallel(divide_up(p.rows, height) * across, [&](Index task) {
    Index top = task / across * height, first = task % across * width;
    run(p, top, std::min(height, p.rows - top), first, std::min(width, p.columns - first));
  });
}

struct ColumnSums {
  Floats x, out;
  Index rows, width;
};

void column_sums(const ColumnSums& a) {
  parallel_column_sums(a.rows, a.width, {a.out}, [a](Index begin, Index end, float** sums) {
    for (Index row = begin; row < end; ++row) {
      Floats x = a.x + row * a.width;
      for_vectors(a.width, [x, total = sums[0]](Index i, int lanes) TURNOUT_LAMBDA { add_to(total + i, x.load(i, lanes)); });
    }
  });
}

}  // namespace

EXPORT(product, Product)
EXPORT(column_sums, ColumnSums)
