// Applies a function to runs of values in a tight loop, as one step of a kernel. A run is a
// sequence of values that are neighbours in memory.
//
//   map<Half>(count, target, [](V a, V b) { return a + b; }, x, y);
//
// The target and the arguments of type Values may be a tensor's own memory, in Real or in Half
// (float16 or bfloat16), so a kernel's first and last steps convert as they go.
#pragma once

#include <optional>

#include "cpu/common/block_io.h"

namespace ne::cpu::CPU_CAPABILITY {

// Indices are ANDed with the mask. A constant has a mask of 0, so one chunk stands for its whole
// run. In a tensor's own memory, loops prefetch `ahead` elements on. Doing so in a buffer would
// only fill the L1 cache with what lies behind it.
template <class T>
struct Run {
  const T* data;
  int64_t index_mask = -1, ahead = 0;
};

// A run whose type, Real or Half, is known only at run time.
template <class Real>
struct Values {
  const void* data = nullptr;
  bool is_half = false;
  int64_t index_mask = -1, ahead = 0;

  Run<Real> as_run() const { return {static_cast<const Real*>(data), index_mask, ahead}; }
};

struct Target {
  void* data;
  bool is_half = false;
  int64_t ahead = 0;
};

template <class Real, class Out, class F, class... In>
__attribute__((noinline)) void map_chunks(int64_t count, Out* to, int64_t ahead, F f,
                                          Run<In>... from) {
  constexpr int64_t kSize = Vec<Real>::size();
  for (int64_t i = 0; i < count; i += kChunk<Real>) {
    // While later steps work in the cache, nothing else would fetch the next tile.
    (__builtin_prefetch(from.data + ((i + from.ahead) & from.index_mask)), ...);
    __builtin_prefetch(to + i + ahead);
    const Vec<Real> low = f(load_vector<Real>(from.data + (i & from.index_mask))...);
    const Vec<Real> high = f(load_vector<Real>(from.data + (i & from.index_mask) + kSize)...);
    store_chunk(to + i, low, high);
  }
}

// Returns the run's last elements, padded with zeros.
template <class Real, class T>
std::array<T, kChunk<Real>> partial_chunk(Run<T> run, int64_t first, int64_t count) {
  std::array<T, kChunk<Real>> chunk = {};
  std::memcpy(chunk.data(), run.data + (first & run.index_mask), count * sizeof(T));
  return chunk;
}

// Nothing past `count` is read or written: the last, partial chunk is worked on in a copy.
template <class Real, class Out, class F, class... In>
void map_runs(int64_t count, Out* to, int64_t ahead, const F& f, Run<In>... from) {
  const int64_t rest = count % kChunk<Real>, whole = count - rest;
  map_chunks<Real>(whole, to, ahead, f, from...);
  if (rest == 0) return;
  Out last[kChunk<Real>];
  map_chunks<Real>(kChunk<Real>, last, 0, f,
                   Run<In>{partial_chunk<Real>(from, whole, rest).data()}...);
  std::memcpy(to + whole, last, rest * sizeof(Out));
}

// Calls body with each argument as a Run of its true type.
template <class Half, class Body>
NE_INLINE void with_runs(Body&& body) {
  body();
}

template <class Half, class Body, class Real, class... Rest>
NE_INLINE void with_runs(Body&& body, Run<Real> first, Rest... rest) {
  with_runs<Half>([&](auto... runs) { body(first, runs...); }, rest...);
}

template <class Half, class Body, class Real, class... Rest>
NE_INLINE void with_runs(Body&& body, Values<Real> first, Rest... rest) {
  if (!first.is_half) return with_runs<Half>(body, first.as_run(), rest...);
  with_runs<Half>(body, Run<Half>{static_cast<const Half*>(first.data), -1, first.ahead}, rest...);
}

template <class Half, class F, class Real, class... Rest>
Values<Real> map(int64_t count, Target to, const F& f, Values<Real> first, Rest... rest) {
  with_runs<Half>(
      [&](auto... runs) {
        to.is_half ? map_runs<Real>(count, static_cast<Half*>(to.data), to.ahead, f, runs...)
                   : map_runs<Real>(count, static_cast<Real*>(to.data), to.ahead, f, runs...);
      },
      first, rest...);
  return {to.data, to.is_half};
}

// Accumulates sum = add(sum, arguments...) over the runs, and returns the total. The last chunk is
// padded with zeros, so these must add nothing.
template <class Half, class Add, class Real, class... Rest>
Real reduce(int64_t count, const Add& add, Values<Real> first, Rest... rest) {
  using V = Vec<Real>;
  V low(0), high(0);
  const auto add_chunk = [&](const auto*... from) {
    low = add(low, load_vector<Real>(from)...);
    high = add(high, load_vector<Real>(from + V::size())...);
  };
  with_runs<Half>(
      [&](auto... runs) {
        int64_t i = 0;
        for (; i + kChunk<Real> <= count; i += kChunk<Real>) {
          add_chunk(runs.data + (i & runs.index_mask)...);
        }
        if (i < count) add_chunk(partial_chunk<Real>(runs, i, count - i).data()...);
      },
      first, rest...);
  return at::vec::vec_reduce_all<Real>(std::plus<V>(), low + high);
}

// Calls body with a value of the Half type that suits the geometry's operands. Where ATen has no
// vector conversions that is Real, and half types go through buffers like any other.
template <class Real, class Body>
void with_half_type([[maybe_unused]] bool is_bfloat16, Body&& body) {
#if defined(CPU_CAPABILITY_AVX2) || defined(CPU_CAPABILITY_AVX512)
  if constexpr (std::is_same_v<Real, float>) {
    is_bfloat16 ? body(c10::BFloat16()) : body(c10::Half());
  } else
#endif
    body(Real());
}

inline bool has_bfloat16(const Geometry& geometry) {
  const auto is_bfloat16 = [](const Operand& o) { return o.dtype == DType::kBFloat16; };
  return std::any_of(geometry.operands.begin(), geometry.operands.end(), is_bfloat16);
}

template <class Real, class Body>
void with_half_type(const Geometry& geometry, Body&& body) {
  with_half_type<Real>(has_bfloat16(geometry), body);
}

// Returns the block's own memory, if that is a run of a type that map() can use without a copy.
template <class Real, class Half>
std::optional<Target> in_place(const Block& block) {
  const bool is_real = block.dtype == kDTypeOf<Real>;
  if (!block.is_run() || !(is_real || block.dtype == kDTypeOf<Half>)) return std::nullopt;
  return Target{block.data, !is_real, tuning::kTile};
}

template <class Real, class Half>
Values<Real> values_of(const Block& block, Real* buffer) {
  if (const auto own = in_place<Real, Half>(block))
    return {own->data, own->is_half, -1, own->ahead};
  read_block(buffer, block);
  return {buffer};
}

}  // namespace ne::cpu::CPU_CAPABILITY
