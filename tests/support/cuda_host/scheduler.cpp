// Runs a grid on one host thread, with a coroutine for each CUDA thread.
//
// The schedule is the least kind that CUDA allows: a warp runs all the way to its next barrier before another
// warp moves, and every other block takes its warps in reverse. A missing barrier then gives a wrong result, always.
#include <ucontext.h>

#include <algorithm>

#include "cuda.h"

namespace {
constexpr unsigned WARP = 32, MOST_THREADS = 1024, STACK = 64 * 1024;
enum State { SHUFFLING, AT_BARRIER, DONE };
enum Verdict { FINE, DIVERGENT_SHUFFLE, DIVERGENT_BARRIER, BAD_LAUNCH };

ucontext_t scheduler, contexts[MOST_THREADS];
State states[MOST_THREADS];
char stacks[MOST_THREADS][STACK];
float offered[MOST_THREADS], exchanged[MOST_THREADS];
void (*body)(void**);
void** body_parameters;

void wait_in(State state) {
  states[threadIdx.x] = state;
  swapcontext(&contexts[threadIdx.x], &scheduler);
}

void thread_main() {
  while (true) {
    body(body_parameters);
    wait_in(DONE);
  }
}

unsigned count(State state, unsigned first, unsigned threads) {
  return std::count(states + first, states + first + threads, state);
}

Verdict run_warp(unsigned first) {
  while (true) {
    for (threadIdx.x = first; threadIdx.x < first + WARP; ++threadIdx.x) {
      swapcontext(&scheduler, &contexts[threadIdx.x]);
    }
    const unsigned shuffling = count(SHUFFLING, first, WARP);
    if (shuffling < WARP) return shuffling ? DIVERGENT_SHUFFLE : FINE;
    std::copy_n(offered + first, WARP, exchanged + first);
  }
}

Verdict run_block(unsigned threads) {
  while (true) {
    for (unsigned first = 0; first < threads; first += WARP) {
      if (Verdict verdict = run_warp(blockIdx.x % 2 ? threads - WARP - first : first)) return verdict;
    }
    const unsigned waiting = count(AT_BARRIER, 0, threads);
    if (waiting < threads) return waiting ? DIVERGENT_BARRIER : FINE;
  }
}
}  // namespace

Coordinate threadIdx, blockIdx, gridDim;

void __syncthreads() { wait_in(AT_BARRIER); }

float __shfl_xor_sync(unsigned, float value, int distance) {
  offered[threadIdx.x] = value;
  wait_in(SHUFFLING);
  return exchanged[threadIdx.x ^ distance];
}

int run_grid(void (*thread)(void**), void** parameters, unsigned blocks, unsigned threads) {
  if (!blocks || !threads || threads % WARP || threads > MOST_THREADS) return BAD_LAUNCH;
  body = thread, body_parameters = parameters, gridDim.x = blocks;
  for (unsigned n = 0; n < threads; ++n) {
    getcontext(&contexts[n]);
    contexts[n].uc_stack.ss_sp = stacks[n], contexts[n].uc_stack.ss_size = STACK;
    makecontext(&contexts[n], thread_main, 0);
  }
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    if (Verdict verdict = run_block(threads)) return verdict;
  }
  return FINE;
}
