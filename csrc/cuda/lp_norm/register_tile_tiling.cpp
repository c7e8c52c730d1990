// Divides an Lp norm among the register tile kernel's blocks and threads.
#include <algorithm>
#include <cmath>

#include "cuda/lp_norm/lp_norm.h"
#include "cuda/tuning.h"

namespace ne::cuda {
namespace {

// Returns the smallest power of two that reaches `wanted`, but no more than `most`.
int power_of_two_for(int64_t wanted, int most) {
  int power = 1;
  while (power < wanted && power < most) power *= 2;
  return power;
}

bool needs_strided(const LpNormPlan& plan) {
  const Geometry& summed = plan.summed;
  const auto has_one_short_step = [&](const Operand& operand) {
    return summed.uniform_dims(operand) == summed.rank &&
           summed.numel() * operand.strides[0] * size_of(operand.dtype) < (int64_t{1} << 32);
  };
  return summed.rank > 2 || summed.numel() > (int64_t{1} << 29) ||
         !has_one_short_step(summed.operands[LpNormPlan::kX]) ||
         !has_one_short_step(summed.operands[LpNormPlan::kOut]);
}

LpNormPath path_for(const LpNormPlan& plan) {
  if (needs_strided(plan)) return LpNormPath::kStrided;
  const bool eps_fits_float = plan.eps == 0 || std::isnormal(static_cast<float>(plan.eps));
  return (plan.p == 1 || plan.p == 2) && eps_fits_float ? LpNormPath::kTuned : LpNormPath::kAnyP;
}

bool fits_vectors(const LpNormPlan& plan, bool rows, int width) {
  const Geometry& along = rows ? plan.summed : plan.kept;
  const Geometry& across = rows ? plan.kept : plan.summed;
  for (const int i : {LpNormPlan::kX, LpNormPlan::kOut}) {
    const Operand& operand = along.operands[i];
    const int run_dims = along.uniform_dims(operand);
    const auto misaligns = [&](int64_t stride) { return stride % width != 0; };
    const auto across_strides = across.operands[i].strides.begin();
    if (operand.strides[0] != 1 || along.elements_below(run_dims) % width != 0 ||
        reinterpret_cast<uintptr_t>(operand.data) % (width * size_of(operand.dtype)) != 0 ||
        std::any_of(operand.strides.begin() + run_dims, operand.strides.end(), misaligns) ||
        (across.numel() > 1 && std::any_of(across_strides, across_strides + kMaxRank, misaligns))) {
      return false;
    }
  }
  return true;
}

int vector_width(const LpNormPlan& plan, bool rows) {
  for (int width = 16 / size_of(plan.dtype()); width >= 4; width /= 2) {
    if (fits_vectors(plan, rows, width)) return width;
  }
  return 1;
}

// Groups give a thread more to load where column vectors have only 8 bytes, or rows are short.
int groups_for(const LpNormPlan& plan, const RegisterTiling& tiling, int64_t vectors) {
  const int bytes = tiling.width * size_of(plan.dtype());
  if (tiling.width == 1) return 1;
  if (!tiling.rows) return tuning::column_groups(bytes);
  const bool is_short = vectors * bytes <= tuning::kLongestGroupedRowBytes;
  return is_short && bytes == 16 ? tuning::kShortRowGroups : 1;
}

// Rows that need at most a warp of lanes share a block. Longer rows have blocks to themselves.
void tile_rows(RegisterTiling& tiling, int64_t lanes_needed, int most_blocks, int64_t vectors) {
  const bool fits = lanes_needed <= tuning::kRegisterTileThreads * most_blocks;
  const int threads = fits ? tuning::kRegisterTileThreads : tuning::kRegisterTileMaxThreads;
  tiling.lanes = std::max(power_of_two_for(lanes_needed, threads),
                          power_of_two_for(vectors / 2, tuning::kFewestRowLanes));
  tiling.slots = tiling.lanes <= kWarp ? threads / tiling.lanes : 1;
}

// Picks the widest tile whose whole columns fit in a cluster, or the widest of all if none does.
void tile_columns(RegisterTiling& tiling, int64_t lanes_needed, int most_blocks, int64_t columns) {
  int threads = tuning::kRegisterTileThreads;
  if (lanes_needed == 1) {
    tiling.lanes = 1, tiling.slots = threads;
    return;
  }
  const int widest = power_of_two_for(columns, tuning::kColumnSlots);
  const auto fits = [&](int slots) { return lanes_needed <= threads / slots * most_blocks; };
  if (!fits(widest)) threads = tuning::kRegisterTileMaxThreads;
  tiling.slots = widest;
  while (!fits(tiling.slots) && tiling.slots > tuning::kFewestColumnSlots) tiling.slots /= 2;
  if (!fits(tiling.slots)) tiling.slots = widest;
  tiling.lanes =
      std::max(power_of_two_for(lanes_needed, threads / tiling.slots), kWarp / tiling.slots);
}

}  // namespace

RegisterTiling tile_in_registers(const LpNormPlan& plan, int most_blocks) {
  RegisterTiling tiling = {};
  tiling.path = path_for(plan);
  tiling.rows = plan.sums_rows();
  tiling.width = tiling.path == LpNormPath::kTuned ? vector_width(plan, tiling.rows) : 1;

  const int64_t vectors = plan.summed.numel() / (tiling.rows ? tiling.width : 1);
  const int vector_bytes = tiling.width * size_of(plan.dtype());
  tiling.groups = groups_for(plan, tiling, vectors);
  const int most_items =
      tuning::register_tile_items(vector_bytes, tiling.path == LpNormPath::kStrided) /
      tiling.groups;
  const int64_t lanes_needed = ceil_div(vectors, most_items);
  if (tiling.rows) {
    tile_rows(tiling, lanes_needed, most_blocks, vectors);
  } else {
    tile_columns(tiling, lanes_needed, most_blocks,
                 ceil_div(plan.kept.numel(), tiling.width * tiling.groups));
  }
  tiling.splits = ceil_div(lanes_needed, tiling.lanes);
  tiling.items = ceil_div(vectors, tiling.splits * tiling.lanes);
  tiling.one_pass = tiling.splits <= most_blocks;
  return tiling;
}

}  // namespace ne::cuda
