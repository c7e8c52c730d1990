// The terms of a sum as the row kernel walks them, a chunk of a row at a time.
#pragma once

#include "cpu/common/tiles.h"
#include "plan/elementwise_plan.h"

namespace ne::cpu::CPU_CAPABILITY {

using Floats = Vec<float>;

// A scale or a bias over a tile.
struct RowScaleOrBias {
  const float* data;
  int64_t row_step;
  int64_t index_mask;  // 0 if one vector stands for the whole row

  NE_INLINE Floats at(int64_t i) const { return Floats::loadu(data + (i & index_mask)); }
};

template <class T>
struct RowTerm {
  const T* x;
  int64_t row_step;
  RowScaleOrBias scale, bias;
  float coeff;

  NE_INLINE Floats at(int64_t i) const {
    return at::vec::fmadd(load_vector<float>(x + i), scale.at(i), bias.at(i));
  }
  NE_INLINE void add_chunk(int64_t i, Floats& low, Floats& high) const {
    prefetch_ahead(x + i, kChunk<float>);
    low = at::vec::fmadd(at(i), Floats(coeff), low);
    high = at::vec::fmadd(at(i + Floats::size()), Floats(coeff), high);
  }
  NE_INLINE void next_row() {
    x += row_step, scale.data += scale.row_step, bias.data += bias.row_step;
  }
};

// A term that is added as it is, such as a residual.
template <class T>
struct PlainRowTerm {
  const T* x;
  int64_t row_step;

  NE_INLINE void add_chunk(int64_t i, Floats& low, Floats& high) const {
    prefetch_ahead(x + i, kChunk<float>);
    low = low + load_vector<float>(x + i), high = high + load_vector<float>(x + i + Floats::size());
  }
  NE_INLINE void next_row() { x += row_step; }
};

// Any number of terms, whose pointers are read from memory for each chunk.
template <class T>
struct RowTermList {
  RowTerm<T>* first;
  RowTerm<T>* end;

  NE_INLINE void add_chunk(int64_t i, Floats& low, Floats& high) const {
    for (const RowTerm<T>* term = first; term != end; ++term) term->add_chunk(i, low, high);
  }
  NE_INLINE void next_row() {
    for (RowTerm<T>* term = first; term != end; ++term) term->next_row();
  }
};

// Provides a tile's scales or biases as floats. A value that holds for a whole row fills one
// vector.
class ScaleOrBiasReader {
 public:
  RowScaleOrBias read(const Source& source, const Tiles& tile) {
    if (source.is_number())
      return Floats(source.number).store(splats_.data), RowScaleOrBias{splats_.data};
    Block block = tile.block(source.operand);
    if (block.column_stride != 0) {
      if (block.dtype == DType::kFloat32 && block.column_stride == 1)
        return {reinterpret_cast<float*>(block.data), block.row_stride, -1};
      block.rows = 1;
      return {converted_.view(block), 0, -1};
    }
    if (block.row_stride == 0) block.rows = 1;
    visit_elements(block, [&](const auto* from) {
      for (int64_t row = 0; row < block.rows; ++row) {
        Floats(static_cast<float>(from[row * block.row_stride]))
            .store(splats_.data + row * Floats::size());
      }
    });
    return {splats_.data, block.rows == 1 ? 0 : Floats::size()};
  }

  static bool can_read(const Geometry& geometry, const Source& source) {
    if (source.is_number()) return true;
    const Operand& operand = geometry.operands[source.operand];
    return operand.strides[0] == 0 ||
           (operand.strides[1] == 0 && geometry.sizes[0] <= tuning::kFewTermsTile) ||
           (operand.strides[0] == 1 && operand.dtype == DType::kFloat32);
  }

  static constexpr int64_t kMostRows = tuning::kFewTermsTile / Floats::size();

 private:
  Buffer<float> splats_;
  CachedBuffer<float> converted_;
};

}  // namespace ne::cpu::CPU_CAPABILITY
