// Rotary positions on a packed projection, (tokens, kv_heads, members, head_dim), whose last member is the value.
// With one member, all heads are queries.
#include "../common/rows.h"
#include "runtime.h"

namespace {

struct Rope {
  Floats qkv, out;
  const int64_t* positions;
  const float* table;  // (positions, 2, pairs): cosines, then sines
  Index tokens, kv_heads, members, head_dim, pairs, inverse;
};

template <class T>
void rotate_tokens(const Rope a, Index begin, Index end) {
  const Index half = a.pairs, rest = a.head_dim - 2 * half;
  const float direction = a.inverse ? -1 : 1;
  for (Index token = begin; token < end; ++token) {
    const float* cosines = a.table + a.positions[token] * 2 * half;
    for (Index head = token * a.kv_heads; head < (token + 1) * a.kv_heads; ++head) {
      const T* from = a.qkv.as<T>() + head * a.members * a.head_dim;
      T* to = a.out.as<T>() + head * a.members * a.head_dim;
      for (Index member = a.members > 1; member < a.members; ++member, from += a.head_dim, to += a.head_dim) {
        for_vectors(half, [&](Index i, int lanes) TURNOUT_LAMBDA {
          Vec first = load(from + i, lanes), second = load(from + half + i, lanes);
          rotate(first, second, load(cosines + i, lanes), load(cosines + half + i, lanes) * direction);
          store(to + i, first, lanes), store(to + half + i, second, lanes);
        });
        if (rest) std::memcpy(to + 2 * half, from + 2 * half, rest * sizeof(T));
      }
      if (a.members > 1) std::memcpy(to, from, a.head_dim * sizeof(T));
    }
  }
}

void rope(const Rope& a) {
  auto run = a.qkv.is_bf16() ? rotate_tokens<BFloat16> : rotate_tokens<float>;
  parallel_rows(a.tokens, a.kv_heads * a.members * a.head_dim, [&](Index begin, Index end) { run(a, begin, end); });
}

}  // namespace

EXPORT(rope, Rope)
