// Divides an Lp norm among the unaligned NCHW kernel's blocks and threads.
#include <algorithm>
#include <numeric>

#include "cuda/lp_norm/unaligned_nchw_args.h"
#include "cuda/tuning.h"

namespace ne::cuda {
namespace {

int width_of(const DenseLpNorm& norm) { return 16 / size_of(norm.dtype); }

// Channels that are this far apart have the same phase.
int period_of(const DenseLpNorm& norm) {
  return width_of(norm) / std::gcd(norm.pixels, width_of(norm));
}

// Blocks grow beyond the best size only if a cluster cannot hold the channels otherwise.
void share_channels(UnalignedNchwArgs& args, int most_items, int most_blocks) {
  const int channels = args.norm.channels, period = period_of(args.norm);
  const auto rows_for = [&](int blocks) -> int {
    return round_up(ceil_div(channels, most_items * blocks), period);
  };
  const int best_rows = tuning::kNchwThreads * width_of(args.norm) / args.pitch / period * period;
  const int blocks = ceil_div(channels, std::max(best_rows, rows_for(most_blocks)) * most_items);
  args.rows = rows_for(blocks);
  args.items = ceil_div(channels, blocks * args.rows);
  args.splits = ceil_div(channels, args.rows * args.items);
}

std::optional<UnalignedNchwLaunch> tile_with(UnalignedNchwArgs args, int most_items,
                                             int most_blocks) {
  const int width = width_of(args.norm);
  share_channels(args, most_items, most_blocks);
  const int64_t vectors_across = int64_t{args.rows} * args.pitch / width;
  if (vectors_across > tuning::kNchwMaxThreads) return std::nullopt;
  const uint32_t threads = round_up(vectors_across, kWarp);

  args.windows = ceil_div(args.norm.pixels, args.window);
  args.by_pitch = Divider::by(args.pitch), args.by_rows = Divider::by(args.rows);
  args.by_windows = Divider::by(args.windows), args.by_splits = Divider::by(args.splits);
  args.sums_at = threads * args.items * kCellBytes / 4;
  args.weights_at = args.sums_at + threads * width;
  args.received_at = args.weights_at + args.rows * args.items + /*the last row's next weight*/ 1;
  const uint32_t shared_bytes =
      4 * (args.received_at + (args.splits > 1 ? args.splits * args.window : 0));
  const int64_t blocks = args.norm.samples * args.windows * args.splits;
  const int last_window = args.norm.pixels - (args.windows - 1) * args.window;
  // A window shorter than a vector could cut one at both ends, which store_halves cannot write.
  if (last_window < width || shared_bytes > most_shared_bytes(most_blocks) || blocks > INT32_MAX)
    return std::nullopt;
  return UnalignedNchwLaunch{args,
                             {static_cast<uint32_t>(blocks), threads, shared_bytes, args.splits}};
}

std::optional<UnalignedNchwLaunch> tile_with_fewest_items(const UnalignedNchwArgs& args,
                                                          int best_items, int most_blocks) {
  for (int items = best_items; items <= tuning::kNchwMaxItems; ++items) {
    if (const auto launch = tile_with(args, items, most_blocks)) return launch;
  }
  return std::nullopt;
}

}  // namespace

std::optional<UnalignedNchwLaunch> tile_joined_rows(const DenseLpNorm& norm, int most_blocks) {
  if (norm.channels % period_of(norm) != 0 || norm.channels < tuning::kFewestJoinedChannels ||
      norm.pixels < width_of(norm) || norm.pixels > tuning::kMostJoinedPixels ||
      norm.sample_bytes() < tuning::kFewestJoinedSampleBytes) {
    return std::nullopt;
  }
  UnalignedNchwArgs args = {norm};
  args.rows_join = true;
  args.window = args.pitch = norm.pixels;
  return tile_with_fewest_items(args, tuning::kJoinedItems, most_blocks);
}

std::optional<UnalignedNchwLaunch> tile_windows(const DenseLpNorm& norm, int most_blocks) {
  if (norm.pixel_bytes() < tuning::kFewestNchwPixelBytes ||
      norm.row_bytes() < tuning::kFewestWindowedRowBytes ||
      norm.sample_bytes() <= tuning::kSharedTileBytes) {
    return std::nullopt;
  }
  const int width = width_of(norm), largest_phase = width - width / period_of(norm);
  UnalignedNchwArgs args = {norm};
  args.window =
      equal_share(norm.pixels, tuning::window_vectors(norm.channels) * width - largest_phase);
  args.pitch = round_up(args.window + largest_phase, width);
  const int items = tuning::window_items(norm.channels, size_of(norm.dtype));
  return tile_with_fewest_items(args, items, most_blocks);
}

}  // namespace ne::cuda
