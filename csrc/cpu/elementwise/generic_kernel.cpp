// The generic kernel. For each tile, it copies the operands that are not runs already into scratch
// buffers, and then evaluates the formula in one pass over the runs.

#include "cpu/common/parallel.h"
#include "cpu/common/term_reader.h"
#include "cpu/elementwise/elementwise.h"
#include "cpu/elementwise/formula_pass.h"
#include "cpu/kernels.h"

namespace ne::cpu::CPU_CAPABILITY {
namespace {

constexpr int kScratchPerTerm = 4;  // for its input, scale, bias and weight

template <class Real, class Half>
class Evaluator {
 public:
  Evaluator(const ElementwisePlan& plan, const Tiles& tile)
      : plan_(plan), tile_(tile), reader_(plan.geometry, tile) {}

  void compute_tile() {
    terms_.clear(), scratch_count_ = 0;
    for (const TermPlan& term : plan_.terms) {
      const TermExtent extent = reader_.extent_of(term);
      if (extent.is_empty()) continue;
      if (terms_.size() == tuning::kTermsPerPass ||
          scratch_count_ + kScratchPerTerm > tuning::kScratchBuffers)
        fold_so_far();
      terms_.push_back(extent.is_whole ? read_term(term, extent) : read_partial_term(term, extent));
    }
    const Block out = tile_.block(0);
    const std::optional<Target> own = is_tiny() ? std::nullopt : in_place<Real, Half>(out);
    const Pass pass{terms_.begin(), terms_.end(), plan_.fold, Real(plan_.post_scale),
                    narrowed<Real>(plan_.activation)};
    pass.run(tile_.size(), own.value_or(Target{result_.data}));
    if (!own) write_block(out, result_.data);
  }

 private:
  using Pass = FormulaPass<Real, Half>;

  // A pass reads and writes at least a group, so a smaller tile must go through buffers.
  bool is_tiny() const { return tile_.size() < kGroup<Real>; }

  // Combines the terms read so far into one, which frees their scratch for further terms.
  void fold_so_far() {
    Pass{terms_.begin(), terms_.end(), plan_.fold}.run(tile_.size(), {result_.data});
    terms_ = {TermValues<Real>{{result_.data}}};
    scratch_count_ = 0;
  }

  template <class InPlace>
  Values<Real> read(const Source& source, const TermExtent& extent) {
    Scratch<Real>& scratch = scratches_[scratch_count_];
    Values<Real> values = reader_.template read<InPlace>(source, extent, scratch);
    if (is_tiny() && values.index_mask != 0) {
      std::memmove(scratch.tile.data, values.data,
                   tile_.size() * (values.is_half ? sizeof(Half) : sizeof(Real)));
      values.data = scratch.tile.data;
    }
    scratch_count_ += values.data == scratch.tile.data || values.data == scratch.splat;
    return values;
  }

  TermValues<Real> read_term(const TermPlan& term, const TermExtent& extent) {
    TermValues<Real> values{read<Half>(term.x, extent)};
    if (term.is_affine()) {
      values.scale = read<Real>(term.scale, extent).as_run();
      values.bias = read<Real>(term.bias, extent).as_run();
    }
    if (!term.weight.is_number()) values.weight = read<Real>(term.weight, extent).as_run();
    values.activation = narrowed<Real>(term.activation);
    values.coeff = term.coeff;
    return values;
  }

  // Computes the term into a buffer, with -0, the identity of the sum, outside the term's extent.
  TermValues<Real> read_partial_term(const TermPlan& term, const TermExtent& extent) {
    const int first_scratch = scratch_count_;
    Real* const buffer = scratches_[first_scratch].tile.data;
    const TermValues<Real> values = read_term(term, extent);
    if (values.x.data != buffer || term.is_affine() || term.is_weighted() ||
        !term.activation.is_identity()) {
      Pass{&values, &values + 1}.run(tile_.size(), {buffer});
      reader_.fill_uncovered(buffer, extent, Real(-0.0));
    }
    scratch_count_ = first_scratch + 1;
    return {{buffer}};
  }

  const ElementwisePlan& plan_;
  const Tiles& tile_;
  TermReader<Real, Half> reader_;
  int scratch_count_ = 0;
  c10::SmallVector<TermValues<Real>, tuning::kTermsPerPass> terms_;
  Scratch<Real> scratches_[tuning::kScratchBuffers];
  Buffer<Real> result_;
};

// Whether every operand's rows can be used where they lie, so that no buffer limits a tile's size.
template <class Real, class Half>
bool needs_no_buffers(const ElementwisePlan& plan) {
  const Geometry& geometry = plan.geometry;
  const auto is_usable = [](const Operand& operand, DType other_type) {
    return operand.strides[0] == 1 &&
           (operand.dtype == kDTypeOf<Real> || operand.dtype == other_type);
  };
  const auto is_ready = [&](const Source& source, DType other_type = kDTypeOf<Real>) {
    return source.is_number() || geometry.operands[source.operand].strides[0] == 0 ||
           is_usable(geometry.operands[source.operand], other_type);
  };
  const auto are_all_ready = [&](const TermPlan& term) {
    return is_ready(term.x, kDTypeOf<Half>) && is_ready(term.scale) && is_ready(term.bias) &&
           is_ready(term.weight);
  };
  return geometry.sizes[0] > tuning::kTile && geometry.channel_dim != 0 &&
         plan.terms.size() <= tuning::kScratchBuffers / kScratchPerTerm &&
         is_usable(plan.out(), kDTypeOf<Half>) &&
         std::all_of(plan.terms.begin(), plan.terms.end(), are_all_ready);
}

// Whether an input lies in memory column by column, and is best transposed in squares.
bool has_mixed_layouts(const Geometry& geometry) {
  const auto is_transposed = [](const Operand& o) { return o.strides[1] == 1 && o.strides[0] > 1; };
  return geometry.rank > 1 && geometry.sizes[1] >= kSquare &&
         std::any_of(geometry.operands.begin() + 1, geometry.operands.end(), is_transposed);
}

// These tiles share the rows equally and are at least a square tall, since a block with fewer rows
// is read element by element.
Tiles transposing_tiles(const Geometry& geometry, int64_t most_elements) {
  const int64_t columns = std::min(geometry.sizes[0], most_elements / kSquare);
  const int64_t parts = ceil_div(geometry.sizes[1], most_elements / columns);
  const int64_t rows = std::max<int64_t>(ceil_div(geometry.sizes[1], parts), kSquare);
  return Tiles(geometry, rows * columns, /*several_rows=*/true, columns);
}

template <class Real, class Half>
void run_elementwise(const ElementwisePlan& plan) {
  const bool is_long = needs_no_buffers<Real, Half>(plan);
  const int64_t buffered_size = plan.terms.size() <= 2 ? tuning::kFewTermsTile : tuning::kTile;
  const int64_t size = is_long ? tuning::kLongTile : buffered_size;
  const Tiles tiles = !is_long && has_mixed_layouts(plan.geometry)
                          ? transposing_tiles(plan.geometry, size)
                          : Tiles(plan.geometry, size, /*several_rows=*/!is_long);
  const int64_t grain = ceil_div(tuning::kGrain, tiles.full_size() * plan.terms.size());
  parallel_for(0, tiles.count(), grain, [&](int64_t first, int64_t end) {
    Tiles tile = tiles;
    tile.seek(first);
    Evaluator<Real, Half> evaluator(plan, tile);
    for (int64_t i = first; i < end; ++i, tile.next()) evaluator.compute_tile();
  });
}

}  // namespace

void run(const ElementwisePlan& plan) {
  if (run_plainly(plan)) return;
  if (plan.in_double) return run_elementwise<double, double>(plan);
  if (run_by_rows(plan)) return;
  with_half_type<float>(plan.geometry,
                        [&](auto half) { run_elementwise<float, decltype(half)>(plan); });
}

}  // namespace ne::cpu::CPU_CAPABILITY
