// Reads a term's input, scale, bias or weight for a thread's current tile.
#pragma once

#include <memory>

#include "cpu/common/map.h"
#include "cpu/common/tiles.h"
#include "plan/elementwise_plan.h"

namespace ne::cpu::CPU_CAPABILITY {

// A term's extent is the part of the tile in which it has values, counted from the first column and
// row. It is less than the whole tile only if the term has fewer channels than the result.
struct TermExtent {
  int64_t columns, rows;
  bool is_whole;

  bool is_empty() const { return rows == 0; }
};

// Scratch holds a source's values when they cannot be used where they lie. It takes either a copy
// of the tile, or one group filled with a constant.
template <class Real>
struct Scratch {
  Buffer<Real> tile;
  Real splat[kGroup<Real>];
};

template <class Real, class Half>
class TermReader {
 public:
  TermReader(const Geometry& geometry, const Tiles& tile) : geometry_(geometry), tile_(tile) {}

  TermExtent extent_of(const TermPlan& term) const {
    TermExtent extent{tile_.columns(), tile_.rows(), true};
    if (!term.is_narrow()) return extent;
    const int dim = geometry_.channel_dim;
    const int64_t left = term.width - tile_.start(dim);
    if (left <= 0) return {0, 0, false};
    if (dim == 0 && left < extent.columns) return {left, extent.rows, false};
    if (dim == 1 && left < extent.rows) return {extent.columns, left, false};
    return extent;
  }

  // Values that can be used where they lie are not copied. With InPlace = Real, those of the Half
  // type are always converted. A copy of less than the whole tile is padded with -0.
  template <class InPlace = Half>
  Values<Real> read(const Source& source, const TermExtent& extent, Scratch<Real>& scratch) {
    if (source.is_number()) return splat(source.number, scratch);
    Block block = tile_.block(source.operand);
    block.columns = extent.columns, block.rows = extent.rows;
    if (block.column_stride == 0 && (block.rows == 1 || block.row_stride == 0)) {
      return splat(first_element<Real>(block), scratch);
    }
    if (!extent.is_whole) {
      fill(scratch.tile.data, tile_.size(), Real(-0.0));
      read_block(scratch.tile.data, block);
      return {scratch.tile.data};
    }
    if (block.rows == 1 || block.row_stride != 0) {
      return values_of<Real, InPlace>(block, scratch.tile.data);
    }
    caches_.resize(geometry_.operands.size());
    auto& cache = caches_[source.operand];
    if (!cache) cache = std::unique_ptr<CachedBuffer<Real>>(new CachedBuffer<Real>);  // not zeroed
    return {cache->view(block)};
  }

  // Sets the elements of a tile that lie outside the term's extent.
  void fill_uncovered(Real* values, const TermExtent& extent, Real value) const {
    const int64_t pitch = tile_.columns();
    for (int64_t row = 0; extent.columns < pitch && row < extent.rows; ++row) {
      fill(values + row * pitch + extent.columns, pitch - extent.columns, value);
    }
    fill(values + extent.rows * pitch, tile_.size() - extent.rows * pitch, value);
  }

 private:
  static Values<Real> splat(Real value, Scratch<Real>& scratch) {
    fill(scratch.splat, kGroup<Real>, value);
    return {scratch.splat, false, 0};
  }

  const Geometry& geometry_;
  const Tiles& tile_;
  // These keep the operands that repeat from row to row, such as a scale in channels_last.
  std::vector<std::unique_ptr<CachedBuffer<Real>>> caches_;
};

}  // namespace ne::cpu::CPU_CAPABILITY
