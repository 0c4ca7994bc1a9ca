#include "runtime.h"

namespace {

// Subnormal numbers, which softmax tails are full of, cost some processors a hundred cycles each.
struct FlushSubnormals {
#ifdef __SSE2__
  unsigned before = _mm_getcsr();
  FlushSubnormals() { _mm_setcsr(before | 0x8040); }
  ~FlushSubnormals() { _mm_setcsr(before); }
#endif
};

constexpr Index MOST_QUEUES = 256;

// Each thread starts on its own run of tasks, whose data the last kernel likely left in its cache, and then
// helps the others.
struct Queues {
  Index tasks, count;
  void (*body)(Index, const void*);
  const void* data;
  std::atomic<bool> failed{false};
  struct alignas(64) {
    std::atomic<Index> next;
  } queue[MOST_QUEUES];

  Index begin(Index owner) const { return owner * tasks / count; }

  void work(Index self) noexcept try {
    [[maybe_unused]] FlushSubnormals flush;
    for (Index step = 0; step < count; ++step) {
      Index owner = (self + step) % count, end = begin(owner + 1);
      auto& next = queue[owner].next;
      for (Index task; next.load(std::memory_order_relaxed) < end && (task = next++) < end;) body(task, data);
    }
  } catch (const std::bad_alloc&) {
    failed = true;
  }
};

void use_threads(const ThreadPool& pool) { thread_pool = pool; }

}  // namespace

void run_tasks(Index tasks, void (*body)(Index, const void*), const void* data) {
  Queues queues;
  queues.tasks = tasks, queues.count = std::min({tasks, thread_count(), MOST_QUEUES});
  queues.body = body, queues.data = data;
  for (Index owner = 0; owner < queues.count; ++owner) queues.queue[owner].next = queues.begin(owner);
  auto work = [](int64_t self, int64_t, void* shared) { static_cast<Queues*>(shared)->work(self); };
  if (thread_pool.parallel_for(0, queues.count, 1, work, &queues) || queues.failed) throw std::bad_alloc();
}

void* Scratch::reserve(size_t bytes) {
#ifdef __SANITIZE_ADDRESS__
  bytes_ = 0;  // Never more than was asked for, so that the sanitizer sees every overrun.
#endif
  if (bytes > bytes_) {
    std::free(std::exchange(data_, nullptr));
    bytes_ = 0;
    if (posix_memalign(&data_, 64, bytes)) throw std::bad_alloc();
    bytes_ = bytes;
  }
  return data_;
}

EXPORT(use_threads, ThreadPool)
