// Chooses an Lp norm kernel, and holds the general one, which takes any plan.

#include "cpu/common/map.h"
#include "cpu/common/parallel.h"
#include "cpu/common/tiles.h"
#include "cpu/kernels.h"
#include "cpu/lp_norm/rows.h"
#include "cpu/lp_norm/strips.h"
#include "math/lp_norm.h"

namespace ne::cpu::CPU_CAPABILITY {
namespace {

constexpr int kX = LpNormPlan::kX, kOut = LpNormPlan::kOut, kWeight = LpNormPlan::kWeight;

// Works on one tile of `kept` at a time, over a range of the tiles of `summed`. With `rows`, the
// kept tile is one sum, and a summed tile holds many of its elements. Otherwise the kept tile is
// many sums side by side, as columns, and a summed tile is one element of each.
template <class Real, class Half>
class LpNormWorker {
 public:
  LpNormWorker(const LpNormPlan& plan, bool rows, const Tiles& kept, const Tiles& summed)
      : plan_(plan), rows_(rows), kept_(kept), summed_(summed) {}

  Tiles& kept() { return kept_; }

  void sum(int64_t first, int64_t end, double* sums) {
    std::fill_n(sums, kept_.columns(), 0.0);
    summed_.seek(first);
    visit_power_sum<V>(Real(plan_.p), [&](auto add) {
      rows_ ? sum_row(end - first, add, *sums) : sum_columns(end - first, add, sums);
    });
  }

  void scale(int64_t first, int64_t end, const double* sums) {
    for (int64_t c = 0; c < kept_.columns(); ++c) {
      per_column_.data[c] = inverse_norm<Real>(sums[c], plan_.p, plan_.eps, plan_.eps_form);
    }
    const auto with_weight = [&](Real weight, Run<Real> factors) {
      scale_block([weight = V(weight)](V x, V factor) { return x * factor * weight; }, factors);
    };
    Real splat[kChunk<Real>];
    fill(splat, kChunk<Real>, per_column_.data[0]);
    const Run<Real> factors = rows_ ? Run<Real>{splat, 0} : Run<Real>{per_column_.data};
    summed_.seek(first);
    for (int64_t i = first; i < end; ++i, summed_.next()) {
      if (!plan_.has_weight_tensor()) {
        with_weight(plan_.weight_number, factors);
      } else if (!rows_) {
        with_weight(first_element<Real>(summed_.block(kWeight)), factors);
      } else {
        scale_block([](V x, V factor, V weight) { return x * factor * weight; }, factors,
                    Run<Real>{weights_.view(summed_.block(kWeight))});
      }
    }
  }

 private:
  using V = Vec<Real>;

  Block block(int operand) const {
    return rows_ ? summed_.block(operand, kept_.byte_offset(operand))
                 : kept_.block(operand, summed_.byte_offset(operand));
  }

  Values<Real> read_x() { return values_of<Real, Half>(block(kX), values_.data); }

  template <class Add>
  void sum_row(int64_t tiles, Add add, double& total) {
    for (; tiles > 0; --tiles, summed_.next()) total += reduce<Half>(summed_.size(), add, read_x());
  }

  template <class Add>
  void sum_columns(int64_t tiles, Add add, double* totals) {
    const int64_t count = kept_.columns();
    Real* const sums = per_column_.data;
    const auto add_to = [=](V x, V sum) { return add(sum, x); };
    for (; tiles > 0; tiles -= tuning::kAdditionsPerBlock) {
      std::fill_n(sums, count, Real(0));
      for (int64_t i = std::min(tiles, tuning::kAdditionsPerBlock); i > 0; --i, summed_.next()) {
        map<Half>(count, {sums}, add_to, read_x(), Run<Real>{sums});
      }
      for (int64_t c = 0; c < count; ++c) totals[c] += sums[c];
    }
  }

  template <class F, class... Factors>
  void scale_block(const F& f, Factors... factors) {
    const Block out = block(kOut);
    const std::optional<Target> own = in_place<Real, Half>(out);
    map<Half>(out.columns * out.rows, own.value_or(Target{values_.data}), f, read_x(), factors...);
    if (!own) write_block(out, values_.data);
  }

  const LpNormPlan& plan_;
  const bool rows_;
  Tiles kept_, summed_;
  Buffer<Real> values_, per_column_;
  CachedBuffer<Real> weights_;
};

template <class Real>
NE_INLINE Real sum_of_row(const Real* row, int64_t length) {
  using V = Vec<Real>;
  V vectors(0);
  Real rest = 0;
  int64_t i = 0;
  for (; i + V::size() <= length; i += V::size()) vectors = vectors + V::loadu(row + i);
  for (; i < length; ++i) rest += row[i];
  return length < V::size() ? rest : rest + at::vec::vec_reduce_all<Real>(std::plus<V>(), vectors);
}

// Takes the short rows that do not suit rows.h. It works on many at a time, in buffers.
template <class Real, class Half>
void normalize_short_rows(const LpNormPlan& plan) {
  using V = Vec<Real>;
  const int64_t length = plan.summed.sizes[0];
  const Tiles all(plan.kept, tuning::kFewTermsTile / length, /*several_rows=*/false);
  const int64_t grain = ceil_div(tuning::kGrain, 2 * tuning::kFewTermsTile);
  parallel_for(0, all.count(), grain, [&](int64_t first, int64_t end) {
    Buffer<Real> x, factors;
    CachedBuffer<Real> weights;
    Real splat[kChunk<Real>];
    fill(splat, kChunk<Real>, Real(plan.weight_number));
    Tiles tile = all;
    tile.seek(first);
    for (int64_t i = first; i < end; ++i, tile.next()) {
      const int64_t count = tile.columns() * length;
      const auto rows_of = [&](int operand) {
        const Block starts =
            operand == kWeight ? Block{plan.summed.operands[kWeight].data} : tile.block(operand);
        const Operand& row = plan.summed.operands[operand];
        return Block{starts.data,    row.dtype,      length,
                     row.strides[0], tile.columns(), starts.column_stride};
      };
      const Values<Real> values = values_of<Real, Real>(rows_of(kX), x.data);
      visit_power_sum<V>(Real(plan.p), [&](auto add) {
        map<Real>(count, {factors.data}, [=](V a) { return add(V(0), a); }, values);
      });
      for (Real* row = factors.data; row < factors.data + count; row += length) {
        fill(row, length,
             inverse_norm<Real>(sum_of_row(row, length), plan.p, plan.eps, plan.eps_form));
      }
      const Block out = rows_of(kOut);
      const std::optional<Target> own = in_place<Real, Half>(out);
      map<Half>(
          count, own.value_or(Target{x.data}),
          [](V factor, V a, V weight) { return a * factor * weight; }, Values<Real>{factors.data},
          values.as_run(),
          plan.has_weight_tensor() ? Run<Real>{weights.view(rows_of(kWeight))}
                                   : Run<Real>{splat, 0});
      if (!own) write_block(out, x.data);
    }
  });
}

// Cuts a few long sums into pieces for the threads to share. The pieces do not depend on the number
// of threads, so neither do the results.
template <class Real, class Half>
void normalize_in_pieces(const LpNormPlan& plan, bool rows, const Tiles& kept,
                         const Tiles& summed) {
  const int64_t width = kept.full_size();
  // With columns, every piece computes a root for each column, so it must be long enough to repay
  // that.
  const int64_t piece_tiles = std::max(ceil_div(tuning::kPiece, width * summed.full_size()),
                                       rows ? 1 : tuning::kAdditionsPerBlock);
  const int64_t pieces = ceil_div(summed.count(), piece_tiles);
  std::vector<double> sums(kept.count() * pieces * width);
  const auto normalize_tiles = [&](int64_t first_tile, int64_t end_tile) {
    const auto each_piece = [&](auto body) {
      parallel_for(first_tile * pieces, end_tile * pieces, 1, [&](int64_t first, int64_t end) {
        LpNormWorker<Real, Half> worker(plan, rows, kept, summed);
        for (int64_t i = first; i < end; ++i) {
          const int64_t piece = i % pieces, start = piece * piece_tiles;
          worker.kept().seek(i / pieces);
          body(worker, start, std::min(start + piece_tiles, summed.count()), &sums[i * width],
               &sums[(i - piece) * width]);
        }
      });
    };
    each_piece([](auto& worker, int64_t first, int64_t end, double* own, double*) {
      worker.sum(first, end, own);
    });
    // Each tile's totals go where its first piece's sums are.
    for (int64_t i = first_tile * pieces; i < end_tile * pieces; ++i) {
      if (i % pieces == 0) continue;
      double* const totals = &sums[(i - i % pieces) * width];
      for (int64_t c = 0; c < width; ++c) totals[c] += sums[i * width + c];
    }
    each_piece([](auto& worker, int64_t first, int64_t end, double*, double* totals) {
      worker.scale(first, end, totals);
    });
  };
  if (kept.count() < tuning::kSumsPerThread * at::get_num_threads())
    return normalize_tiles(0, kept.count());
  // Here one thread takes all pieces of a tile, which is then still in its cache when it is scaled.
  parallel_for(0, kept.count(), 1, [&](int64_t first, int64_t end) {
    for (int64_t i = first; i < end; ++i) normalize_tiles(i, i + 1);
  });
}

template <class Real, class Half>
void run_lp_norm(const LpNormPlan& plan) {
  if (plan.sums_rows() && plan.summed.rank == 1 &&
      plan.summed.sizes[0] <= tuning::kLongestShortRow) {
    return normalize_short_rows<Real, Half>(plan);
  }
  const bool rows = plan.sums_rows() || plan.kept.sizes[0] < tuning::kFewestColumns;
  const Tiles kept(plan.kept, rows ? 1 : tuning::kTile, /*several_rows=*/false);
  const Tiles summed(plan.summed, rows ? tuning::kFewTermsTile : 1, /*several_rows=*/true);
  const int64_t width = kept.full_size();
  const int64_t tile_elements = width * plan.summed.numel();

  if (kept.count() >= tuning::kFewSums || tile_elements <= 2 * tuning::kPiece) {
    const int64_t grain = ceil_div(tuning::kGrain, 2 * tile_elements);
    return parallel_for(0, kept.count(), grain, [&](int64_t first, int64_t end) {
      LpNormWorker<Real, Half> worker(plan, rows, kept, summed);
      worker.kept().seek(first);
      double sums[tuning::kTile];
      for (int64_t i = first; i < end; ++i, worker.kept().next()) {
        worker.sum(0, summed.count(), sums);
        worker.scale(0, summed.count(), sums);
      }
    });
  }

  normalize_in_pieces<Real, Half>(plan, rows, kept, summed);
}

// T is a type that vectors load and store directly, as strips.h and rows.h require.
template <class T, class Half>
void run_unbuffered(const LpNormPlan& plan) {
  if (suits_strips(plan)) return normalize_strips<T>(plan);
  if (suits_lp_norm_rows(plan)) return normalize_rows<T>(plan);
  run_lp_norm<float, Half>(plan);
}

}  // namespace

void run(const LpNormPlan& plan) {
  if (plan.dtype() == DType::kFloat64) return run_lp_norm<double, double>(plan);
  with_half_type<float>(plan.kept, [&](auto half) {
    using Half = decltype(half);
    if (plan.dtype() == DType::kFloat32) return run_unbuffered<float, Half>(plan);
    if (plan.dtype() == kDTypeOf<Half>) return run_unbuffered<Half, Half>(plan);
    run_lp_norm<float, Half>(plan);
  });
}

}  // namespace ne::cpu::CPU_CAPABILITY
