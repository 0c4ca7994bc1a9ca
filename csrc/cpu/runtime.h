// Threads, working memory and entry points. The kernels use no PyTorch header: they borrow its threads through
// two functions of its stable C interface, so they build in seconds and obey `torch.set_num_threads`.
#pragma once
#include <atomic>
#include <cstdlib>
#include <new>

#include "vector.h"

struct Span {
  Index begin, end;

  Index size() const { return end - begin; }
  Span within(Span other) const { return {std::max(begin, other.begin), std::min(end, other.end)}; }
};

struct ThreadPool {
  int32_t (*parallel_for)(int64_t begin, int64_t end, int64_t grain, void (*body)(int64_t, int64_t, void*), void* data);
  int32_t (*count)(uint32_t* threads);
};
inline ThreadPool thread_pool;

// While one of these lives, the kernels that this thread calls keep to it. A task can then be a whole matmul.
struct OneThread {
  static inline thread_local bool active = false;
  OneThread() { active = true; }
  ~OneThread() { active = false; }
};

inline Index thread_count() {
  uint32_t threads = 1;
  if (!OneThread::active) thread_pool.count(&threads);
  return threads;
}

// Runs `body(task)` for each task. Tasks write to separate memory, so no result depends on who ran which.
void run_tasks(Index tasks, void (*body)(Index, const void*), const void* data);

template <class Body>
void parallel(Index tasks, const Body& body) {
  run_tasks(
      tasks, [](Index task, const void* data) { (*static_cast<const Body*>(data))(task); }, &body);
}

// Memory that a thread keeps from call to call, so that it is not faulted in again. Its content is undefined.
class Scratch {
 public:
  template <class T>
  T* take(Index count) {
    return static_cast<T*>(reserve(std::max<Index>(count, 1) * sizeof(T)));
  }
  float* zeros(Index count) { return static_cast<float*>(std::memset(take<float>(count), 0, count * sizeof(float))); }
  ~Scratch() { release(); }

 private:
  void* reserve(size_t bytes);
  void release();
  void *data_ = nullptr, *mapping_ = nullptr;
  size_t bytes_ = 0;
};

// Runs of rows, cut by size alone, so that sums over them do not depend on the number of threads.
struct RowGroups {
  Index rows, count;

  RowGroups(Index rows, Index width)
      : rows(rows), count(std::min({rows, divide_up(rows * width, 1 << 14), Index(128)})) {}
  Index begin(Index group) const { return group * rows / count; }
};

// Runs `body(begin, end)` over all rows.
template <class Body>
void parallel_rows(Index rows, Index width, const Body& body) {
  RowGroups groups(rows, width);
  parallel(groups.count, [&](Index group) { body(groups.begin(group), groups.begin(group + 1)); });
}

// Runs `body(begin, end, sums)` over all rows. It adds to `sums[k]`, rows of whole vectors that start at zero,
// and each of `totals` that is present gets the sum of all of those.
template <int COUNT, class Body>
void parallel_column_sums(Index rows, Index width, const Floats (&totals)[COUNT], const Body& body) {
  static thread_local Scratch memory;
  RowGroups groups(rows, std::min<Index>(width, 512));
  Index padded = round_up(width, LANES);
  float* partial = memory.take<float>(groups.count * COUNT * padded);
  parallel(groups.count, [&](Index group) {
    float* sums[COUNT];
    for (int k = 0; k < COUNT; ++k) std::fill_n(sums[k] = partial + (group * COUNT + k) * padded, padded, 0.0f);
    body(groups.begin(group), groups.begin(group + 1), sums);
  });
  for (int k = 0; k < COUNT; ++k) {
    if (!totals[k]) continue;
    for_vectors(width, [&](Index i, int lanes) {
      Vec total{};
      for (Index group = 0; group < groups.count; ++group) total += load(partial + (group * COUNT + k) * padded + i);
      totals[k].store(i, total, lanes);
    });
  }
}

TURNOUT_INLINE void add_to(float* sums, Vec x) { store(sums, load(sums) + x); }

// Exports `turnout_NAME`. Its argument is a struct of 8-byte fields, and it returns 1 if memory ran out.
#define EXPORT(NAME, Arguments)                                                                      \
  extern "C" __attribute__((visibility("default"))) int turnout_##NAME(const Arguments* arguments) { \
    try {                                                                                            \
      return NAME(*arguments), 0;                                                                    \
    } catch (const std::bad_alloc&) {                                                                \
      return 1;                                                                                      \
    }                                                                                                \
  }
