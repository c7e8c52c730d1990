// Cuts a geometry into tiles. A tile is what a thread works on at one time: a part of one row, or
// several short rows. Dimension 0 runs along a row, and dimension 1 across the rows.
//
// With the sizes (49,64,8) and up to 1024 elements, a tile has 49 columns and 20 rows. The 64 rows
// of each sample make four tiles, the last of which has 4 rows.
#pragma once

#include <algorithm>

#include "cpu/common/block_io.h"

namespace ne::cpu::CPU_CAPABILITY {

// A cursor over the tiles. It has no current tile until seek() is called.
class Tiles {
 public:
  Tiles(const Geometry& geometry, int64_t most_elements, bool several_rows)
      : Tiles(geometry, most_elements, several_rows, most_elements) {}

  Tiles(const Geometry& geometry, int64_t most_elements, bool several_rows, int64_t most_columns)
      : geometry_(geometry), rank_(geometry.rank) {
    steps_.fill(1);
    // A long row is cut into nearly equal parts of whole cache lines, to avoid a short last part.
    const int64_t row = geometry.sizes[0], share = ceil_div(row, ceil_div(row, most_columns));
    steps_[0] = std::min({row, round_up(share, 128), most_columns});
    if (several_rows && rank_ > 1)
      steps_[1] = std::min(geometry.sizes[1], most_elements / steps_[0]);
    for (int d = 0; d < rank_; ++d) count_ *= ceil_div(geometry.sizes[d], steps_[d]);
  }

  int64_t count() const { return count_; }
  int64_t full_size() const { return steps_[0] * steps_[1]; }

  void seek(int64_t tile) {
    for (int d = 0; d < rank_; ++d) {
      const int64_t along = tile == 0 ? 1 : ceil_div(geometry_.sizes[d], steps_[d]);
      start_[d] = tile % along * steps_[d];
      tile /= along;
    }
    measure();
  }

  void next() {
    for (int d = 0; d < rank_ && (start_[d] += steps_[d]) >= geometry_.sizes[d]; ++d) start_[d] = 0;
    measure();
  }

  int64_t start(int dim) const { return start_[dim]; }
  int64_t columns() const { return columns_; }
  int64_t rows() const { return rows_; }
  int64_t size() const { return columns_ * rows_; }

  int64_t byte_offset(int operand) const {
    const Operand& walked = geometry_.operands[operand];
    int64_t offset = 0;
    for (int d = 0; d < rank_; ++d) offset += start_[d] * walked.strides[d];
    return offset * size_of(walked.dtype);
  }

  Block block(int operand, int64_t extra_bytes = 0) const {
    const Operand& walked = geometry_.operands[operand];
    char* const data = walked.data + byte_offset(operand) + extra_bytes;
    Block block{data, walked.dtype, columns(), walked.strides[0], rows(), walked.strides[1]};
    const bool splits_rows = steps_[0] < geometry_.sizes[0];
    block.next_tile = splits_rows ? steps_[0] * block.column_stride : rows_ * block.row_stride;
    return block;
  }

 private:
  void measure() {
    columns_ = std::min(steps_[0], geometry_.sizes[0] - start_[0]);
    rows_ = rank_ > 1 ? std::min(steps_[1], geometry_.sizes[1] - start_[1]) : 1;
  }

  const Geometry& geometry_;
  const int rank_;
  PerDim steps_;
  PerDim start_ = {};
  int64_t count_ = 1, columns_ = 0, rows_ = 0;
};

}  // namespace ne::cpu::CPU_CAPABILITY
