// Moves elements between tensors of any type and dense buffers of Real, which is the type of the
// arithmetic (float or double).
#pragma once

#include <ATen/cpu/vec/functional.h>

#include <cstring>

#include "cpu/common/prefetch.h"
#include "cpu/common/vector_lanes.h"
#include "cpu/tuning.h"
#include "plan/geometry.h"

namespace ne::cpu::CPU_CAPABILITY {

template <class Real>
using Vec = at::vec::Vectorized<Real>;

// A chunk is two vectors of Real. Loops take a chunk at a time, since that many floats convert to
// one vector of a half type.
template <class Real>
constexpr int64_t kChunk = 2 * Vec<Real>::size();

// A group is the vectors of the result that the generic kernel holds in registers at once. They
// take half of the registers of AVX2.
constexpr int kGroupVectors = 8;
template <class Real>
constexpr int64_t kGroup = kGroupVectors * Vec<Real>::size();

template <class T>
constexpr DType kDTypeOf = std::is_same_v<T, double>      ? DType::kFloat64
                           : std::is_same_v<T, float>     ? DType::kFloat32
                           : std::is_same_v<T, c10::Half> ? DType::kFloat16
                                                          : DType::kBFloat16;

template <class Real>
struct alignas(64) Buffer {
  Real data[tuning::kFewTermsTile];
};

// A block is a rectangle of a tensor's elements, usually one operand's part of a tile. Its strides
// count elements. When it is copied into a buffer, its rows are `pitch` elements apart.
struct Block {
  char* data;
  DType dtype;
  int64_t columns, column_stride;
  int64_t rows = 1, row_stride = 0;
  int64_t pitch = columns;
  int64_t next_tile = 0;  // elements from here to the block that is likely to follow

  bool has_unbroken_rows() const {
    return rows == 1 || (pitch == columns && row_stride == columns * column_stride);
  }

  bool is_run() const { return column_stride == 1 && pitch == columns && has_unbroken_rows(); }
};

// Calls visitor with a typed pointer to the block's first element.
template <class Visitor>
NE_INLINE void visit_elements(const Block& block, Visitor&& visitor) {
  switch (block.dtype) {
    case DType::kFloat16:
      return visitor(reinterpret_cast<c10::Half*>(block.data));
    case DType::kBFloat16:
      return visitor(reinterpret_cast<c10::BFloat16*>(block.data));
    case DType::kFloat32:
      return visitor(reinterpret_cast<float*>(block.data));
    case DType::kFloat64:
      return visitor(reinterpret_cast<double*>(block.data));
    case DType::kUInt8:
      return visitor(reinterpret_cast<uint8_t*>(block.data));
    case DType::kInt8:
      return visitor(reinterpret_cast<int8_t*>(block.data));
    case DType::kInt16:
      return visitor(reinterpret_cast<int16_t*>(block.data));
    case DType::kInt32:
      return visitor(reinterpret_cast<int32_t*>(block.data));
    case DType::kInt64:
      return visitor(reinterpret_cast<int64_t*>(block.data));
  }
}

template <class Real>
NE_INLINE Real first_element(const Block& block) {
  Real value = 0;
  visit_elements(block, [&](const auto* element) { value = static_cast<Real>(*element); });
  return value;
}

template <class T, class Real>
constexpr bool kWidensInVectors =
    std::is_same_v<Real, float> && c10::is_reduced_floating_point_v<T>;

// Calls body(i) at the start of every kStep elements of [0, count). The last step overlaps its
// neighbour rather than passing the end, so `count` must be at least kStep.
template <int64_t kStep, class Body>
NE_INLINE void each_chunk(int64_t count, Body&& body) {
  for (int64_t i = 0; i < count - kStep; i += kStep) body(i);
  body(count - kStep);
}

template <class Real>
NE_INLINE void fill(Real* to, int64_t count, Real value) {
  constexpr int64_t kSize = Vec<Real>::size();
  if (count < kSize) return void(std::fill_n(to, count, value));
  // Only the first and the last store may straddle two cache lines.
  const Vec<Real> values(value);
  values.store(to);
  const int64_t to_boundary = kSize - reinterpret_cast<uintptr_t>(to) / sizeof(Real) % kSize;
#pragma GCC unroll 4
  for (int64_t i = to_boundary; i < count - kSize; i += kSize) values.store(to + i);
  values.store(to + count - kSize);
}

template <class Real, class T>
NE_INLINE Vec<Real> load_vector(const T* from) {
  if constexpr (std::is_same_v<T, Real>) {
    return Vec<Real>::loadu(from);
  } else {
    Vec<float> values;
    at::vec::load_to_float(from, values);
    return values;
  }
}

template <class T, class Real>
NE_INLINE void store_chunk(T* to, Vec<Real> low, Vec<Real> high) {
  if constexpr (std::is_same_v<T, Real>) {
    low.store(to), high.store(to + Vec<Real>::size());
  } else {
    at::vec::convert_from_float<T>(low, high).store(to);
  }
}

template <class Real, class T>
NE_INLINE void read_row(Real* to, const T* from, int64_t count, int64_t stride) {
  constexpr int64_t kSize = Vec<Real>::size();
  if (stride == 0) return fill(to, count, static_cast<Real>(*from));
  if (stride == 1 && count >= kSize) {
    return each_chunk<kSize>(count, [&](int64_t i) {
      if constexpr (kWidensInVectors<T, Real> || std::is_same_v<T, Real>) {
        load_vector<Real>(from + i).store(to + i);
      } else {
        std::copy_n(from + i, kSize, to + i);
      }
    });
  }
  for (int64_t i = 0; i < count; ++i) to[i] = static_cast<Real>(from[i * stride]);
}

template <class Real, class T>
NE_INLINE void write_row(T* to, const Real* from, int64_t count, int64_t stride) {
  constexpr int64_t kSize = Vec<Real>::size();
  if constexpr (kWidensInVectors<T, Real>) {
    if (stride == 1 && count >= 2 * kSize) {
      return each_chunk<2 * kSize>(count, [&](int64_t i) {
        store_chunk(to + i, Vec<Real>::loadu(from + i), Vec<Real>::loadu(from + i + kSize));
      });
    }
  }
  if (stride == 1) return void(std::copy_n(from, count, to));
  for (int64_t i = 0; i < count; ++i) to[i * stride] = static_cast<T>(from[i]);
}

// The side of the squares that ATen transposes in registers.
constexpr int kSquare = 16;

// Reads a block that lies in memory column by column, as NCHW does in a walk over channels_last, by
// transposing squares of it. The last squares overlap their neighbours.
inline void read_by_columns(float* buffer, const Block& block) {
  alignas(64) float square[kSquare * kSquare];
  for (int64_t c = 0; c < block.columns; c += kSquare) {
    const int64_t column = std::min(c, block.columns - kSquare);
    for (int64_t r = 0; r < block.rows; r += kSquare) {
      const int64_t row = std::min(r, block.rows - kSquare);
      visit_elements(block, [&](const auto* first) {
        for (int k = 0; k < kSquare; ++k) {
          const auto* const from = first + (column + k) * block.column_stride + row;
          prefetch<Cache::kL2>(from + block.next_tile + kSquare - 1, 1);
          read_row(square + k * kSquare, from, kSquare, 1);
        }
      });
      at::vec::transpose_mxn<float, kSquare, kSquare>(
          square, kSquare, buffer + row * block.pitch + column, block.pitch);
    }
  }
}

// The rows of a slice have gaps between them, which no hardware prefetcher follows.
template <class T>
NE_INLINE void prefetch_next_tile(const T* row, const Block& block) {
  if (block.rows == 1 || block.column_stride != 1) return;
  prefetch<Cache::kL2>(row + block.next_tile, block.columns);
  prefetch<Cache::kL2>(row + block.next_tile + block.columns - 1, 1);
}

template <class Real>
void read_block(Real* buffer, Block block) {
  if (block.has_unbroken_rows()) block.columns *= std::exchange(block.rows, 1);
  if constexpr (std::is_same_v<Real, float>) {
    if (block.row_stride == 1 && block.column_stride > 1 &&
        std::min(block.rows, block.columns) >= kSquare)
      return read_by_columns(buffer, block);
  }
  visit_elements(block, [=](const auto* from) {
    for (int64_t row = 0; row < block.rows; ++row) {
      prefetch_next_tile(from + row * block.row_stride, block);
      read_row(buffer + row * block.pitch, from + row * block.row_stride, block.columns,
               block.column_stride);
    }
  });
}

template <class Real>
void write_block(Block block, const Real* buffer) {
  if (block.has_unbroken_rows()) block.columns *= std::exchange(block.rows, 1);
  visit_elements(block, [=](auto* to) {
    for (int64_t row = 0; row < block.rows; ++row) {
      prefetch_next_tile(to + row * block.row_stride, block);
      write_row(to + row * block.row_stride, buffer + row * block.pitch, block.columns,
                block.column_stride);
    }
  });
}

// A buffer that skips the read when it holds the block already, as a broadcast operand often does.
template <class Real>
class CachedBuffer {
 public:
  const Real* view(const Block& block) {
    if (block.data != data_ || block.columns != columns_ || block.rows != rows_ ||
        block.pitch != pitch_) {
      data_ = block.data, columns_ = block.columns, rows_ = block.rows, pitch_ = block.pitch;
      read_block(buffer_.data, block);
    }
    return buffer_.data;
  }

 private:
  Buffer<Real> buffer_;
  const char* data_ = nullptr;
  int64_t columns_ = 0, rows_ = 0, pitch_ = 0;
};

}  // namespace ne::cpu::CPU_CAPABILITY
