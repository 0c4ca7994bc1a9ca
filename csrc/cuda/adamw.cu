// AdamW on many fp32 tensors in one launch. A block takes CHUNK elements of one of them.
#include "pack.cuh"

struct Entry {
  float *values, *grad, *first, *second;
  // This already counts the step being taken.
  const float* step;
  Index size, first_block;
};

// `decay` multiplies the weights. The rates are one minus the betas, which fp32 holds better than the betas.
template <int THREADS, int VECTOR, int CHUNK>
TURNOUT_INLINE void adamw(const Index* table, Index entries, float lr, float first_rate, float second_rate,
                          float decay, float eps, const float* divisor, const float* skip) {
  if (*skip) return;
  const Entry* found = reinterpret_cast<const Entry*>(table);
  for (int left = entries; left > 1; left -= left / 2) {
    if (found[left / 2].first_block <= blockIdx.x) found += left / 2;
  }
  const Entry entry = *found;
  const auto correction = [&](float rate) { return -expm1f(*entry.step * log1pf(-rate)); };
  const float stride = lr / correction(first_rate), spread = rsqrtf(correction(second_rate)), scale = 1 / *divisor;

  const auto update = [&]<int N>(Index at, Pack<float, N> values) {
    const auto grads = load<N>(entry.grad, at), firsts = load<N>(entry.first, at), seconds = load<N>(entry.second, at);
    float value[N], first[N], second[N];
    UNROLLED(i, N) {
      const float grad = grads[i] * scale;
      first[i] = firsts[i] + first_rate * (grad - firsts[i]);
      second[i] = seconds[i] + second_rate * (grad * grad - seconds[i]);
      value[i] = values[i] * decay - stride * first[i] / (sqrtf(second[i]) * spread + eps);
    }
    store(entry.values, at, value);
    store(entry.first, at, first);
    store(entry.second, at, second);
  };
  const Index start = (blockIdx.x - entry.first_block) * CHUNK;
  const Index stop = start + CHUNK < entry.size ? start + CHUNK : entry.size, whole = stop - stop % VECTOR;
  for (Index at = start + threadIdx.x * VECTOR; at < whole; at += THREADS * VECTOR) {
    update(at, load<VECTOR>(entry.values, at));
  }
  if (const Index at = whole + threadIdx.x; at < stop) update(at, load<1>(entry.values, at));
}
