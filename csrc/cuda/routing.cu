// Choosing each token's experts, and sorting the choices. Nothing here is atomic, so every order is fixed.
#include "../common/routing.h"
#include "reduce.cuh"

// A thread takes a token. Its logits are a few cache lines, and all of this is small beside the experts' matmuls.
template <int THREADS, int EXPERTS, int ACTIVE, int SIGMOID, int RENORMALIZE>
TURNOUT_INLINE void route(const float* logits, const auto* bias, Index tokens, Index* chosen, float* weights,
                          float* shares, float* lse) {
  const Index token = Index(blockIdx.x) * THREADS + threadIdx.x, all = token * EXPERTS, own = token * ACTIVE;
  if (token >= tokens) return;
  const float* given = GIVEN(bias) ? reinterpret_cast<const float*>(bias) : nullptr;
  const Router<Index> router{EXPERTS, ACTIVE, SIGMOID, RENORMALIZE};
  router.forward(logits + all, given, chosen + own, weights + own, shares + all, lse + token);
}

template <int THREADS, int EXPERTS, int ACTIVE, int SIGMOID, int RENORMALIZE>
TURNOUT_INLINE void route_backward(const float* logits, const Index* chosen, const float* weights, const float* shares,
                                   const float* lse, const float* grad_weights, const float* grad_shares,
                                   const float* grad_lse, Index tokens, float* grad) {
  const Index token = Index(blockIdx.x) * THREADS + threadIdx.x, all = token * EXPERTS, own = token * ACTIVE;
  if (token >= tokens) return;
  const Router<Index> router{EXPERTS, ACTIVE, SIGMOID, RENORMALIZE};
  router.backward(logits + all, chosen + own, weights + own, shares + all, lse[token], grad_weights + own,
                  grad_shares + all, grad_lse[token], grad + all);
}

struct Counted {
  int before, all;
};

// How many of a warp's lanes are `set`, and how many of those come before this one.
TURNOUT_INLINE Counted count_lanes(bool set) {
  float before = 0.0f, all = set;
  UNROLLED(step, 5) {
    const float other = __shfl_xor_sync(0xFFFFFFFFu, all, 1 << step);
    before += threadIdx.x >> step & 1 ? other : 0.0f, all += other;
  }
  return {int(before), int(all)};
}

// A block places the pairs of one expert, and each of its warps those in one stretch. A first pass counts the rows
// that come before a warp's: those of lower experts, and this expert's in earlier stretches.
template <int THREADS>
TURNOUT_INLINE void group(const Index* chosen, Index count, Index* ends, Index* pairs, Index* places) {
  constexpr int WARPS = THREADS / WARP;
  __shared__ int lower[WARPS], equal[WARPS];
  const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
  const Index expert = blockIdx.x, stretch = (count + THREADS - 1) / THREADS * WARP;
  const Index begin = warp * stretch, end = begin + stretch < count ? begin + stretch : count;

  float below = 0.0f, own = 0.0f;  // A stretch has far fewer than 2^24 pairs.
  for (Index pair = begin + lane; pair < end; pair += WARP) {
    if (chosen[pair] < 0 || chosen[pair] >= gridDim.x) __trap();
    below += chosen[pair] < expert, own += chosen[pair] == expert;
  }
  below = lanes_sum<WARP>(below), own = lanes_sum<WARP>(own);
  if (lane == 0) lower[warp] = below, equal[warp] = own;
  __syncthreads();

  Index row = 0;
  for (int other = 0; other < WARPS; ++other) row += lower[other] + (other < warp ? equal[other] : 0);
  for (Index first = begin; first < end; first += WARP) {
    const Index pair = first + lane;
    const bool mine = pair < end && chosen[pair] == expert;
    const Counted counted = count_lanes(mine);
    if (mine) pairs[places[pair] = row + counted.before] = pair;
    row += counted.all;
  }
  if (threadIdx.x == THREADS - 1) ends[expert] = row;
}
