#include "runtime.h"

#include <sys/mman.h>

namespace {

// Subnormal numbers, which softmax tails are full of, cost some processors a hundred cycles each.
struct FlushSubnormals {
#ifdef __SSE2__
  unsigned before = _mm_getcsr();
  FlushSubnormals() { _mm_setcsr(before | 0x8040); }
  ~FlushSubnormals() { _mm_setcsr(before); }
#endif
};

#ifdef __SANITIZE_ADDRESS__
constexpr bool EXACT_SIZES = true;  // Never more memory than was asked for, so that the sanitizer sees every overrun.
#else
constexpr bool EXACT_SIZES = false;
#endif
constexpr size_t HUGE_PAGE = 2 << 20;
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
  if (bytes <= bytes_ && !EXACT_SIZES) return data_;
  release();
  if (bytes < HUGE_PAGE / 16 || EXACT_SIZES) {
    if (posix_memalign(&data_, 64, bytes)) throw std::bad_alloc();
  } else {
    // In the heap, a lasting block would split the holes that a step's largest tensors leave for the next step's.
    bytes = round_up(bytes, HUGE_PAGE);
    void* mapping = mmap(nullptr, bytes + HUGE_PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED) throw std::bad_alloc();
    // A block that is to stay in the L2 cache spreads evenly over it only if its physical memory is in one piece.
    mapping_ = mapping, data_ = reinterpret_cast<void*>(round_up(uintptr_t(mapping), HUGE_PAGE));
#ifdef MADV_HUGEPAGE
    madvise(data_, bytes, MADV_HUGEPAGE);
#endif
  }
  bytes_ = bytes;
  return data_;
}

void Scratch::release() {
  mapping_ ? void(munmap(mapping_, bytes_ + HUGE_PAGE)) : std::free(data_);
  mapping_ = data_ = nullptr, bytes_ = 0;
}

EXPORT(use_threads, ThreadPool)
