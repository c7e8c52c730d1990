// Divides an Lp norm among the shared tile kernel's blocks and threads.
#include <algorithm>

#include "cuda/lp_norm/shared_tile_args.h"
#include "cuda/tuning.h"

namespace ne::cuda {
namespace {

// In channels_last, each pixel's channels are a row. Threads on neighbouring rows of odd length
// meet no bank conflicts, provided that with 2-byte types a warp takes every other row. If the tile
// has too few rows for that, whole warps share a row instead.
void share_rows(SharedTileArgs& args, int element_bytes) {
  constexpr int kThreads = tuning::kSharedTileThreads;
  const int channels = args.tile_channels, slots_in_order = kWarp * 4 / element_bytes;
  args.lanes = 1;
  while (args.lanes < kThreads && kThreads / args.lanes > args.tile_samples) args.lanes *= 2;
  if (kThreads / args.lanes < slots_in_order) {
    args.order = SharedTileArgs::Order::kLanesFirst;
    args.lanes = std::max(args.lanes, kWarp);
  } else if (element_bytes == 2 && channels % 2 == 1) {
    args.order = SharedTileArgs::Order::kEvenSlotsFirst;
  }
  args.slots = kThreads / args.lanes;
  args.tile_samples -= args.tile_samples % args.slots;
}

void share_columns(SharedTileArgs& args) {
  const int sums = args.tile_samples * args.window;
  args.slots =
      std::min(sums, std::clamp(sums * args.tile_channels / tuning::kSharedTileItems,
                                tuning::kSharedTileThreads, tuning::kSharedTileMaxThreads));
  const int nearest =
      (sums * args.tile_channels / tuning::kSharedTileItems + args.slots / 2) / args.slots;
  args.lanes = std::clamp(nearest, 1, tuning::kSharedTileMaxThreads / args.slots);
}

}  // namespace

std::optional<SharedTileLaunch> tile_in_shared_memory(const DenseLpNorm& norm, int most_blocks) {
  const int bytes = size_of(norm.dtype), width = 16 / bytes;
  const int tile_elements = tuning::kSharedTileBytes / bytes;
  const int sample_elements = norm.channels * norm.pixels;
  const uint32_t most_bytes = most_shared_bytes(most_blocks);

  SharedTileArgs args = {norm};
  const bool has_windows = norm.pixel_bytes() < tuning::kFewestNchwPixelBytes;
  if (!has_windows && norm.sample_bytes() / most_blocks > most_bytes) return std::nullopt;
  args.window = has_windows ? equal_share(norm.pixels, tile_elements / norm.channels) : norm.pixels;
  args.windows = ceil_div(norm.pixels, args.window);
  args.pitch = args.window + (norm.pixels - args.window) % width;
  const int wanted_splits =
      std::min<int>(ceil_div(norm.channels * args.window, tile_elements), most_blocks);
  args.tile_channels = ceil_div(norm.channels, wanted_splits);
  args.splits = ceil_div(norm.channels, args.tile_channels);
  args.tile_samples = std::max(tile_elements / sample_elements, 1);
  norm.pixels == 1 ? share_rows(args, bytes) : share_columns(args);
  args.by_pixels = Divider::by(norm.pixels);
  args.by_first =
      Divider::by(args.order == SharedTileArgs::Order::kLanesFirst ? args.lanes : args.slots);

  const bool shares_sums = args.lanes > 1 || args.splits > 1;
  const int sums = args.tile_samples * args.window;
  args.sums_pitch = shares_sums ? sums | 1 : 0;
  args.weights_at =
      ceil_div((args.tile_samples * args.tile_channels * args.pitch + width) * bytes, 4);
  args.sums_at = args.weights_at + (norm.weight_step ? args.tile_channels : kLongestShortSum);
  args.received_at = args.sums_at + args.lanes * args.sums_pitch;
  const uint32_t shared_bytes =
      4 * (args.received_at + (args.splits > 1 ? args.splits * args.sums_pitch : 0));
  const int64_t blocks = ceil_div(norm.samples, args.tile_samples) * args.windows * args.splits;
  if (shared_bytes > most_bytes || blocks > INT32_MAX) return std::nullopt;
  const uint32_t threads = round_up(args.lanes * args.slots, kWarp);
  return SharedTileLaunch{args,
                          {static_cast<uint32_t>(blocks), threads, shared_bytes, args.splits}};
}

}  // namespace ne::cuda
