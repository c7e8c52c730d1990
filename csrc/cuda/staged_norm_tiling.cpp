// Divides a normalisation among the staged kernel's blocks and threads.
#include <algorithm>

#include "cuda/staged_norm_args.h"
#include "cuda/tuning.h"

namespace ne::cuda {
namespace {

std::optional<Extents> dense_extents(const NormalizePlan& plan) {
  const Geometry &kept = plan.kept, &summed = plan.summed;
  const bool rows = plan.sums_rows();
  const int64_t channels = summed.sizes[0], pixels = rows ? 1 : kept.sizes[0];
  const int sample_dim = rows ? 0 : 1;
  const auto is_dense = [&](int i) {
    const Operand& operand = kept.operands[i];
    return reinterpret_cast<uintptr_t>(operand.data) % 16 == 0 &&
           summed.operands[i].strides[0] == pixels && (rows || operand.strides[0] == 1) &&
           (kept.numel() == pixels || operand.strides[sample_dim] == channels * pixels);
  };
  if (summed.rank > 1 || kept.rank > sample_dim + 1 || channels * pixels > INT32_MAX / 2 ||
      !is_dense(NormalizePlan::kX) || !is_dense(NormalizePlan::kOut)) {
    return std::nullopt;
  }
  return Extents{kept.numel() / pixels, static_cast<int32_t>(channels),
                 static_cast<int32_t>(pixels)};
}

// As few equal parts as keep each within `most`.
int32_t equal_share(int64_t size, int64_t most) { return ceil_div(size, ceil_div(size, most)); }

// Each pixel of channels_last is a row. Threads on neighbouring rows of odd length meet no bank
// conflicts, once those of a half type take every other row. Too few rows for that go by lanes.
void share_rows(StagedNormArgs& args, int element_bytes) {
  constexpr int kThreads = tuning::kStagedThreads;
  const int channels = args.tile_channels, slots_in_order = kWarp * 4 / element_bytes;
  args.lanes = 1;
  while (args.lanes < kThreads && kThreads / args.lanes > args.tile_samples) args.lanes *= 2;
  if (kThreads / args.lanes < slots_in_order) {
    args.order = StagedNormArgs::Order::kLanesFirst;
    args.lanes = std::max(args.lanes, kWarp);
  } else if (element_bytes == 2 && channels % 2 == 1) {
    args.order = StagedNormArgs::Order::kEvenSlotsFirst;
  }
  args.slots = kThreads / args.lanes;
  args.tile_samples -= args.tile_samples % args.slots;
}

void share_columns(StagedNormArgs& args) {
  const int sums = args.tile_samples * args.tensor.pixels;
  args.slots = equal_share(sums, tuning::kStagedMaxThreads);
  const int nearest =
      (sums * args.tile_channels / tuning::kStagedItems + args.slots / 2) / args.slots;
  args.lanes = std::clamp(nearest, 1, tuning::kStagedMaxThreads / args.slots);
}

}  // namespace

std::optional<StagedNormLaunch> stage_normalize(const NormalizePlan& plan, bool has_clusters) {
  const std::optional<Extents> tensor = dense_extents(plan);
  if (!tensor || !is_tuned(plan.dtype())) return std::nullopt;
  const int bytes = size_of(plan.dtype()), width = 16 / bytes;
  const int tile_elements = tuning::kStagedTileBytes / bytes;
  const int most_blocks = has_clusters ? tuning::kMaxClusterBlocks : 1;
  const int sample_elements = tensor->channels * tensor->pixels;
  const int wanted_splits = std::min<int>(ceil_div(sample_elements, tile_elements), most_blocks);
  const uint32_t most_bytes = has_clusters ? kClusterSharedBytes : kUsualSharedBytes;
  if (sample_elements / most_blocks > int64_t{most_bytes} / bytes) return std::nullopt;

  StagedNormArgs args = {plan.kept.operands[NormalizePlan::kX].data,
                         plan.kept.operands[NormalizePlan::kOut].data};
  if (plan.has_weight_tensor()) {
    const Operand& weight = plan.summed.operands[NormalizePlan::kWeight];
    args.weight = weight.data;
    args.weight_has_x_type = weight.dtype == plan.dtype();
    args.weight_step = weight.strides[0];
  }
  args.weight_number = plan.weight_number, args.p = plan.p, args.eps = plan.eps;

  args.tensor = *tensor;
  args.tile_channels = ceil_div(tensor->channels, wanted_splits);
  args.splits = ceil_div(tensor->channels, args.tile_channels);
  if (args.splits > 1 && args.tile_channels < tuning::kStagedFewestChannels) return std::nullopt;
  args.tile_samples = std::max(tile_elements / sample_elements, 1);
  tensor->pixels == 1 ? share_rows(args, bytes) : share_columns(args);
  args.by_pixels = Divider::by(tensor->pixels);
  args.by_first =
      Divider::by(args.order == StagedNormArgs::Order::kLanesFirst ? args.lanes : args.slots);

  const bool shares_sums = args.lanes > 1 || args.splits > 1;
  const int sums = args.tile_samples * tensor->pixels;
  args.sums_pitch = shares_sums ? sums | 1 : 0;
  args.weights_at = ceil_div((sums * args.tile_channels + width) * bytes, 4);
  args.sums_at = args.weights_at + (args.weight_step ? args.tile_channels : 1);
  args.mail_at = args.sums_at + args.lanes * args.sums_pitch;
  const uint32_t shared_bytes =
      4 * (args.mail_at + (args.splits > 1 ? args.splits * args.sums_pitch : 0));
  const int64_t blocks = ceil_div(tensor->samples, args.tile_samples) * args.splits;
  if (shared_bytes > most_bytes || blocks > INT32_MAX) return std::nullopt;
  return StagedNormLaunch{args, plan.dtype(), static_cast<uint32_t>(blocks),
                          static_cast<uint32_t>(round_up(args.lanes * args.slots, kWarp)),
                          shared_bytes};
}

}  // namespace ne::cuda
