// Each warp loads its fragments straight from global memory. Several may share one tile's sum, so
// that a small layer takes about one trip to the cache.
#pragma once

#include "cuda/convolution/windows.cuh"

namespace ne::cuda {

template <class T, int kTall, int kWide, int kAhead>
NE_INLINE void convolve_directly(const DenseArgs& args) {
  using Tile = WarpTile<T, kTall, kWide>;
  extern __shared__ float4 handed_over[];
  const uint32_t warp = threadIdx.x / kWarp, team = args.by_splits.divide(warp);
  const uint32_t part = warp - team * args.splits, index = blockIdx.x * args.group + team;
  const int32_t row = args.by_columns.divide(index);
  const int32_t first_filter = (index - row * args.columns) * Tile::kFilters;
  const TilePlace place = Tile::place_of(row * Tile::kPixels, first_filter, args.pixels);
  const Windows<Tile::kLanePixels> windows(args, place.pixel);
  const int32_t step = args.splits * kChunkBytes;
  int32_t byte = part * kChunkBytes + lane_cell() * 16;

  const char* filters[kWide];
#pragma unroll
  for (int j = 0; j < kWide; ++j) filters[j] = filter_at(args, first_filter + Tile::filter_of(j));
  Fragment weights[kAhead][kWide];
  const auto load_weights = [&] {
    each_element<kAhead, kWide>([&](int c, int j) {
      const int32_t at = byte + c * step;
      load_packet<16>(weights[c][j], filters[j] + at, at < args.filter_bytes);
    });
  };
  typename Tile::Epilogue epilogue(args.plan.epilogue, args.plan.filters);
  Chunks<T, kAhead, Tile::kLanePixels> chunks(args, windows, byte, step);
  chunks.pin();
  if (!args.plan.weights_are_settled) await_previous_kernel();
  load_weights();
  epilogue.load_parameters(place.channel);
  for (int32_t at = byte + kAhead * step; row == 0 && at < args.filter_bytes; at += step) {
#pragma unroll
    for (const char* filter : filters) prefetch_into_l2(filter + at);
  }

  take_turn();
  if (part == 0) epilogue.load_residual(place);
  Tile tile;
  while (true) {
    Fragment x[kAhead][Tile::kLanePixels];
    chunks.load(args, windows, x);
#pragma unroll
    for (int c = 0; c < kAhead; ++c) tile.multiply(x[c], [&](int j) { return weights[c][j]; });
    byte += kAhead * step;
    if (byte - lane_cell() * 16 >= args.filter_bytes) break;
    load_weights();
    chunks = {args, windows, byte, step};
  }

  if (args.splits > 1) {
    float4* const own = handed_over + warp * Tile::kQuads * kWarp + threadIdx.x % kWarp;
    if (part > 0) tile.hand_over([&](int at, float4 quad) { own[at] = quad; });
    __syncthreads();
    if (part > 0) return;
    tile.add(own + Tile::kQuads * kWarp, args.splits - 1);
  }
  tile.finish(epilogue, place);
}

}  // namespace ne::cuda
