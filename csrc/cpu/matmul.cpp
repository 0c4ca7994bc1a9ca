// Whole matrix multiplications. Each thread takes a rectangle of the output, packs a block of the right matrix that
// fits its L2 cache, and streams the left matrix's rows past it.
#include "matmul.h"

#include <vector>

#include "runtime.h"
#include "tile.h"

namespace {

// The size and the depth of a packed block. Processors with AVX-512 have at least 1 MiB of L2 cache, and others half.
constexpr Index BLOCK_WORDS = (LANES == 16 ? 384 : 192) * 1024 / sizeof(Word), MOST_WORDS = 384;
// These bound the packed left matrix and the partial sums that a thread holds.
constexpr Index MOST_ROWS = 1536, MOST_COLUMNS = 1024;

// A part of a matmul: ranges of its rows, columns and depth.
struct Part {
  Span rows, columns, depth;
};

// Calls `body` on the fewest pieces of a range that are at most `most`, equal, and multiples of `unit`.
template <class Body>
void for_pieces(Span range, Index most, Index unit, Body body) {
  Index size = round_up(divide_up(range.size(), divide_up(range.size(), most)), unit);
  for (Index first = range.begin; first < range.end; first += size)
    body(Span{first, std::min(first + size, range.end)});
}

// One block of the right matrix, and the rows that pass it. Steps of one `group` of columns share a packed
// left matrix and a buffer of partial sums.
struct Step : Part {
  Span group;

  bool starts_group() const { return columns.begin == group.begin; }
};

template <class T>
std::vector<Step> plan(const Part& part, bool packs_left) {
  Index words = divide_up(part.depth.size(), PER_WORD<T>);
  Index width = round_down(BLOCK_WORDS / round_up(divide_up(words, divide_up(words, MOST_WORDS)), LANES), PANEL);
  std::vector<Step> steps;
  for_pieces(part.rows, MOST_ROWS, LEFT_PANEL, [&](Span rows) {
    for_pieces(part.columns, packs_left ? MOST_COLUMNS : width, PANEL, [&](Span group) {
      for_pieces(part.depth, MOST_WORDS * PER_WORD<T>, LANES * PER_WORD<T>, [&](Span depth) {
        for_pieces(group, width, PANEL, [&](Span columns) { steps.push_back({{rows, columns, depth}, group}); });
      });
    });
  });
  return steps;
}

// Adds one of `shares` equal shares of a part of a matrix to what is fetched ahead.
template <class T>
void fetch_share(Ahead& ahead, const Matrix& x, Span rows, Span columns, Index share, Index shares) {
  const T* corner = x.at<T>(rows.begin, columns.begin);
  Index stride = x.row_stride;
  if (x.column_stride != 1) std::swap(rows, columns), stride = x.column_stride;
  Index each = divide_up(rows.size(), shares), first = share * each;
  ahead.add(corner + first * stride, stride * sizeof(T), std::min(each, rows.size() - first),
            columns.size() * sizeof(T));
}

// A step's part of the left matrix: where it lies, if its rows are whole words, and otherwise packed.
struct Strips {
  Left left;
  Index words;
  bool in_panels;

  template <class T>
  static Strips of(const Matrix& x, const Step& step) {
    static thread_local Scratch memory;
    const Index rows = step.rows.size(), depth = step.depth.size(), words = divide_up(depth, PER_WORD<T>);
    const T* corner = x.at<T>(step.rows.begin, step.depth.begin);
    if (x.column_stride == 1 && depth % PER_WORD<T> == 0) {
      return {{corner, x.row_stride * Index(sizeof(T)), sizeof(Word)}, words, false};
    }
    Word* packed = memory.take<Word>(round_up(rows, LEFT_PANEL) * words);
    if (x.column_stride == 1) return {copy_rows(corner, x.row_stride, rows, depth, packed), words, false};
    pack<T, LEFT_PANEL>(corner, x.column_stride, depth, rows, packed);
    return {{packed, sizeof(Word), LEFT_PANEL * sizeof(Word)}, words, true};
  }

  Left at(Index row) const { return in_panels ? left.at(row % LEFT_PANEL, row / LEFT_PANEL * words) : left.at(row, 0); }

  // The strip at `row`, or as much of the next panel.
  void fetch(Ahead& ahead, Index row, Index rows) const {
    Index bytes = words * sizeof(Word);
    if (!in_panels) return ahead.add(at(row).data, left.row_stride, rows, bytes);
    ahead.add(static_cast<const char*>(left.data) + (row + LEFT_PANEL - TILE_ROWS) * bytes, 0, 1, TILE_ROWS * bytes);
  }
};

template <class T>
Right pack_block(const Matrix& x, const Step& step) {
  static thread_local Scratch memory;
  const Index depth = step.depth.size(), columns = step.columns.size();
  const T* corner = x.at<T>(step.depth.begin, step.columns.begin);
  Word* packed = memory.take<Word>(round_up(columns, PANEL) * divide_up(depth, PER_WORD<T>));
  return x.column_stride == 1 ? pack(corner, x.row_stride, depth, columns, packed)
                              : pack_transposed(corner, x.column_stride, depth, columns, packed);
}

// Passes a step's strips by its block. Meanwhile it fetches the next strip, and a share of what the next step packs.
template <class T>
void run_step(const Matmul& p, const Step& step, const Step* next, const Strips& left, const Target& target) {
  const Right right = pack_block<T>(p.right, step);
  const Index rows = step.rows.size(), columns = step.columns.size();
  const Index strips = divide_up(rows, TILE_ROWS), size = target.data.element_size();
  for (Index strip = 0; strip < strips; ++strip) {
    const Index row = strip * TILE_ROWS, below = row + TILE_ROWS, coming = std::min<Index>(TILE_ROWS, rows - below);
    const Target soon = target.at(below, 0);
    Ahead ahead;
    left.fetch(ahead, below, coming);
    if (soon.start_stride && soon.start.tagged != soon.data.tagged) {
      const Index start_size = soon.start.element_size();
      ahead.add(soon.start.as<char>(), soon.start_stride * start_size, coming, columns * start_size);
    }
    ahead.add(soon.data.as<char>(), soon.stride * size, coming, columns * size);
    if (next) fetch_share<T>(ahead, p.right, next->depth, next->columns, strip, strips);
    if (next && left.in_panels && next->starts_group())
      fetch_share<T>(ahead, p.left, next->rows, next->depth, strip, strips);
    multiply<T>(std::min<Index>(TILE_ROWS, rows - row), columns, right.words, left.at(row), right, target.at(row, 0),
                &ahead);
  }
}

// `whole` is where the matmul's first element goes.
template <class T>
void multiply_part(const Matmul& p, const Part& part, const Target& whole) {
  static thread_local Scratch memory;
  const std::vector<Step> steps = plan<T>(part, p.left.column_stride != 1);
  Strips left{};
  float* sums = nullptr;
  for (const Step& step : steps) {
    if (step.starts_group()) left = Strips::of<T>(p.left, step);
    // Sums stay in fp32 until the last step of the depth.
    const bool first = step.depth.begin == part.depth.begin, last = step.depth.end == part.depth.end;
    Target target = whole.at(step.rows.begin, step.columns.begin), partial = target;
    if (whole.data.is_bf16() && !(first && last)) {
      if (first && step.starts_group()) sums = memory.take<float>(step.rows.size() * step.group.size());
      partial = Target::set(sums + step.rows.size() * (step.columns.begin - step.group.begin), step.columns.size());
    }
    if (!last) target.data = partial.data, target.stride = partial.stride;
    if (!first) target.start = partial.data, target.start_stride = partial.stride;
    run_step<T>(p, step, &step == &steps.back() ? nullptr : &step + 1, left, target);
  }
}

// The size of each thread's part.
struct Grid {
  Index height, width, depth;
};

// Of the grids with a part for each thread, this takes the one whose parts cost least, in multiplications of a word.
// Fetching a word costs dozens of those. Most of all a left one, since a thread has its own rows in its cache.
Grid divide(const Matmul& p) {
  const Index threads = std::min(thread_count(), divide_up(std::max<Index>(p.rows, 16) * p.columns * p.depth, 1 << 18));
  const Index per_word = p.left.data.is_bf16() ? 2 : 1;
  constexpr Index LEFT_WORD = 48, RIGHT_WORD = 16, PARTIAL_SUM = 12;
  Grid best{};
  double least = INFINITE;
  for (Index layers = 1; layers <= threads; layers *= 2) {
    for (Index down = 1; down * layers <= threads; ++down) {
      Grid g{round_up(divide_up(p.rows, down), 2), round_up(divide_up(p.columns, threads / layers / down), LANES),
             round_up(divide_up(p.depth, layers), 2)};
      double area = g.height * g.width;
      double cost = (area + LEFT_WORD * g.height + RIGHT_WORD * g.width) * g.depth / per_word +
                    (layers > 1 ? PARTIAL_SUM * area : 0);
      if (cost < least) least = cost, best = g;
    }
  }
  return best;
}

// Generation multiplies a row or two by a whole weight. That is a matter of reading the weight once, unpacked.
constexpr Index FEW_ROWS = 4;

template <class T>
void dot_products(const Matmul& p, Index begin, Index end) {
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

}  // namespace

void matmul(const Matmul& p) {
  if (!p.rows || !p.columns) return;
  if (!p.depth || (p.rows <= FEW_ROWS && p.left.column_stride == 1 && p.right.row_stride == 1)) {
    auto run = p.left.data.is_bf16() ? dot_products<BFloat16> : dot_products<float>;
    return parallel_rows(p.columns, p.depth + 1, [&](Index begin, Index end) { run(p, begin, end); });
  }
  static thread_local Scratch bias_memory, layer_memory;
  Target whole = p.accumulate ? Target::add(p.out, p.columns) : Target{p.out, p.columns};
  if (p.bias) {
    whole.start = Floats::of(bias_memory.take<float>(p.columns));
    convert(p.bias, whole.start, p.columns);
  }
  const Grid grid = divide(p);
  const Index down = divide_up(p.rows, grid.height), across = divide_up(p.columns, grid.width);
  const Index layers = divide_up(p.depth, grid.depth), area = p.rows * p.columns;
  // Where the depth is divided, each layer of parts has an output of its own, and these are added in order.
  float* outputs = layers > 1 ? layer_memory.take<float>(layers * area) : nullptr;
  auto run = p.left.data.is_bf16() ? multiply_part<BFloat16> : multiply_part<float>;
  parallel(layers * down * across, [&](Index task) {
    auto piece = [](Index index, Index size, Index total) {
      return Span{index * size, std::min((index + 1) * size, total)};
    };
    Index layer = task / across / down;
    Part part{piece(task / across % down, grid.height, p.rows), piece(task % across, grid.width, p.columns),
            piece(layer, grid.depth, p.depth)};
    run(p, part, outputs ? Target::set(outputs + layer * area, p.columns) : whole);
  });
  if (!outputs) return;
  parallel_rows(p.rows, p.columns * layers, [&](Index begin, Index end) {
    for (Index row = begin; row < end; ++row) {
      const Target line = whole.at(row, 0);
      const float* parts = outputs + row * p.columns;
      for_vectors(p.columns, [line, parts, layers, area](Index i, int lanes) TURNOUT_LAMBDA {
        Vec total = line.start ? line.start.load(i, lanes) : Vec{};
        for (Index layer = 0; layer < layers; ++layer) total += load(parts + layer * area + i, lanes);
        line.data.store(i, total, lanes);
      });
    }
  });
}

namespace {

// A projection of (rows, inputs) by an (outputs, inputs) weight.
struct Linear {
  Floats x, weight, bias, out;
  Index rows, inputs, outputs;
};

void linear(const Linear& a) {
  matmul({{a.x, a.inputs, 1}, {a.weight, 1, a.inputs}, a.bias, a.out, a.rows, a.outputs, a.inputs, false});
}

// Each gradient is optional.
struct LinearBackward {
  Floats grad, x, weight, grad_x, grad_weight, grad_bias;
  Index rows, inputs, outputs;
};

void linear_backward(const LinearBackward& a) {
  if (a.grad_bias) {
    parallel_column_sums(a.rows, a.outputs, {a.grad_bias}, [&](Index begin, Index end, float** sums) {
      for (Index row = begin; row < end; ++row) {
        for_vectors(a.outputs, [grad = a.grad + row * a.outputs, total = sums[0]](Index i, int lanes)
                                   TURNOUT_LAMBDA { add_to(total + i, grad.load(i, lanes)); });
      }
    });
  }
  if (a.grad_weight)
    matmul({{a.grad, 1, a.outputs}, {a.x, a.inputs, 1}, {}, a.grad_weight, a.outputs, a.inputs, a.rows, false});
  if (a.grad_x)
    matmul({{a.grad, a.outputs, 1}, {a.weight, a.inputs, 1}, {}, a.grad_x, a.rows, a.inputs, a.outputs, false});
}

}  // namespace

EXPORT(matmul, Matmul)
EXPORT(linear, Linear)
EXPORT(linear_backward, LinearBackward)
