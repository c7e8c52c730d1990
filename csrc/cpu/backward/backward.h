// The CPU's backward kernels take one tile at a time through the chain rule, a step at a time, in
// buffers that fit the L1 cache. They compute again what they need of the forward pass.
//
// For relu(x * scale + y) with a contiguous x of shape (8,64,14,14) and a scale per channel, a tile
// is up to 5 maps. One step zeroes the incoming gradient where the result was 0. The next
// multiplies it by x, and each map's total is added to the partial sum for its channel's scale.
// Another multiplies the masked gradient by the scale, which gives the gradient of x. The gradient
// of y is the masked gradient itself.
//
// This header shares the tiles among the threads, and delivers each tile's gradients.
#pragma once

#include "cpu/common/parallel.h"
#include "cpu/common/term_reader.h"
#include "cpu/kernels.h"

namespace ne::cpu::CPU_CAPABILITY {

// Holds the partial sums for the gradients of broadcast operands. The tiles are divided into parts
// that depend on the shape alone, and each part has sums of its own, so the result does not depend
// on the number of threads.
class GradientSums {
 public:
  GradientSums(const GradientPlan& plan, const Tiles& tiles, AllocateSums allocate)
      : data_(plan.outputs.size()), part_sizes_(plan.outputs.size()) {
    const Geometry& geometry = plan.geometry;
    std::vector<Geometry> shapes(plan.outputs.size());
    int64_t summed_elements = 1;
    for (size_t i = 0; i < shapes.size(); ++i) {
      if (!plan.is_summed(plan.outputs[i])) continue;
      shapes[i] = {geometry.rank, geometry.sizes};
      for (int d = 0; d < geometry.rank; ++d) {
        if (plan.sums_along(plan.outputs[i], d)) shapes[i].sizes[d] = 1;
      }
      summed_elements += shapes[i].numel();
    }
    const int64_t affordable =
        geometry.numel() / std::max(16 * summed_elements, tuning::kGrain / 2);
    parts_ = std::clamp<int64_t>(affordable, 1, std::min(tuning::kMostParts, tiles.count()));
    strides_.resize(shapes.size());
    for (size_t i = 0; i < shapes.size(); ++i) {
      if (shapes[i].rank == 0) continue;
      data_[i] = allocate(i, shapes[i].sizes, parts_);
      part_sizes_[i] = shapes[i].numel();
      for (int d = 0; d < geometry.rank; ++d) {
        strides_[i][d] = shapes[i].sizes[d] == 1 ? 0 : shapes[i].elements_below(d);
      }
    }
  }

  int64_t parts() const { return parts_; }
  const PerDim& strides(GradOutputId id) const { return strides_[id]; }

  // Returns null unless the gradient output is summed.
  double* data(GradOutputId id, int64_t part) const { return data_[id] + part * part_sizes_[id]; }

 private:
  std::vector<double*> data_;
  std::vector<int64_t> part_sizes_;
  std::vector<PerDim> strides_;
  int64_t parts_;
};

// Writes a tile's gradient to its tensor, or adds it to the partial sums if it is summed.
template <class Real>
class GradOutputWriter {
 public:
  GradOutputWriter(const GradientPlan& plan, const GradientSums& sums, int64_t part,
                   const Tiles& tile)
      : plan_(plan), sums_(sums), tile_(tile) {
    for (size_t i = 0; i < plan.outputs.size(); ++i) totals_.push_back(sums.data(i, part));
  }

  void emit(GradOutputId id, Values<Real> tile_values, const TermExtent& extent) {
    const Real* values = tile_values.as_run().data;
    if (tile_values.index_mask == 0) {
      fill(buffer_.data, tile_.size(), *values);
      values = buffer_.data;
    }
    if (totals_[id] != nullptr) return add(id, values, extent);
    Block block = tile_.block(plan_.outputs[id].operand);
    block.columns = extent.columns, block.rows = extent.rows;
    write_block(block, values);
  }

  // The tensor's own part of a whole tile, unless the gradient is summed.
  std::optional<Block> block_of(GradOutputId id) const {
    if (totals_[id] != nullptr) return std::nullopt;
    return tile_.block(plan_.outputs[id].operand);
  }

 private:
  using V = Vec<Real>;

  void add(GradOutputId id, const Real* values, TermExtent extent) {
    const PerDim& strides = sums_.strides(id);
    double* totals = totals_[id];
    for (int d = 0; d < plan_.geometry.rank; ++d) totals += tile_.start(d) * strides[d];
    for (int64_t row = 0; row < extent.rows;
         ++row, values += tile_.columns(), totals += strides[1]) {
      if (strides[0] == 0) {
        *totals += reduce<Real>(extent.columns, std::plus<V>(), Values<Real>{values});
      } else {
        for (int64_t c = 0; c < extent.columns; ++c) totals[c] += values[c];
      }
    }
  }

  const GradientPlan& plan_;
  const GradientSums& sums_;
  const Tiles& tile_;
  std::vector<double*> totals_;
  Buffer<Real> buffer_;
};

// Calls Worker<Real>(plan, tile, outputs).compute_tile() on every tile.
template <template <class> class Worker, class Plan>
void run_gradient(const Plan& plan, AllocateSums allocate) {
  const Tiles tiles(plan.geometry, tuning::kTile, /*several_rows=*/true);
  const GradientSums sums(plan, tiles, allocate);
  const auto run_part = [&](auto real, int64_t part) {
    const int64_t first = tiles.count() * part / sums.parts();
    const int64_t end = tiles.count() * (part + 1) / sums.parts();
    Tiles tile = tiles;
    tile.seek(first);
    GradOutputWriter<decltype(real)> outputs(plan, sums, part, tile);
    Worker<decltype(real)> worker(plan, tile, outputs);
    for (int64_t i = first; i < end; ++i, tile.next()) worker.compute_tile();
  };
  parallel_for(0, sums.parts(), 1, [&](int64_t first, int64_t end) {
    for (int64_t part = first; part < end; ++part) {
      plan.in_double ? run_part(double(), part) : run_part(float(), part);
    }
  });
}

}  // namespace ne::cpu::CPU_CAPABILITY
