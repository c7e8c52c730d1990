// A block copies some slices of the filters into shared memory, once. Its warps then walk over the
// pixels on their own, with no barrier, and use each tile of pixels for all slices in turn.
#pragma once

#include "cuda/convolution/windows.cuh"

namespace ne::cuda {

// Reads rows that make no aligned vectors, element by element. Neighbouring lanes take neighbouring
// elements, which then share their cache lines.
template <class T>
struct Gathering {
  static constexpr int kWidth = 16 / sizeof(T), kChunkElements = 4 * kWidth;

  // element(index in the chunk, packet) loads one.
  template <class Element>
  static NE_INLINE Fragment fragment(Element&& element) {
    Packet<4> elements[kWidth];
#pragma unroll
    for (int k = 0; k < kWidth; ++k) element(4 * k + lane_cell(), elements[k]);
    return join<sizeof(T)>(elements);
  }

  // One test must tell if an element is padding. So a tap has a bit for its row and one for its
  // column, and a window has the bits of those that lie outside the map. There is no dilation.
  static constexpr uint32_t kBeyondFilter = 1u << 31;

  static NE_INLINE uint2 offset_and_bits(const DenseArgs& args, int32_t element) {
    const Tap tap(args, element * sizeof(T), args.plan.channel_stride / sizeof(T));
    const uint32_t bits = 1 << min(tap.down, kLargestGatheredSide - 1) |
                          1 << (kLargestGatheredSide + min(tap.across, kLargestGatheredSide - 1));
    return {uint32_t(tap.offset), element * sizeof(T) < args.filter_bytes ? bits : kBeyondFilter};
  }

  static NE_INLINE uint32_t outside(const DenseArgs& args, const Window& window) {
    const auto below = [](int32_t count) {
      return (1u << min(max(count, 0), kLargestGatheredSide)) - 1;
    };
    const uint32_t rows = below(args.plan.down.x_size - window.top) & ~below(-window.top);
    const uint32_t columns = below(args.plan.across.x_size - window.left) & ~below(-window.left);
    return ~(rows | columns << kLargestGatheredSide);
  }
};

template <class T, int kTall, int kWide, int kWarps, bool kGathers>
NE_INLINE void convolve_with_resident_filters(const DenseArgs& args) {
  using Tile = WarpTile<T, kTall, kWide>;
  constexpr int kChunkElements = Gathering<T>::kChunkElements;
  extern __shared__ uint4 resident[];
  const int32_t warp = threadIdx.x / kWarp, walker = args.by_columns.divide(blockIdx.x);
  const int32_t first_filter = (blockIdx.x - walker * args.columns) * args.group * Tile::kFilters;
  const int32_t end_filter =
      min(first_filter + int32_t(args.group) * Tile::kFilters, args.plan.filters);
  const int32_t chunks = (args.filter_bytes + kChunkBytes - 1) / kChunkBytes;
  uint4* const fragments = resident + threadIdx.x % kWarp;  // [slice][chunk][MMA][lane]
  uint2* const taps = reinterpret_cast<uint2*>(resident + args.group * chunks * kWide * kWarp);

  if (!args.plan.weights_are_settled) await_previous_kernel();
  for (int32_t task = warp; task < int32_t(args.group) * chunks; task += kWarps) {
    const int32_t slice = task / chunks, byte = (task - slice * chunks) * kChunkBytes;
    Fragment loaded[kWide];
#pragma unroll
    for (int j = 0; j < kWide; ++j) {
      const char* const filter =
          filter_at(args, first_filter + slice * Tile::kFilters + Tile::filter_of(j));
      if constexpr (kGathers) {
        loaded[j] = Gathering<T>::fragment([&](int index, Packet<4>& element) {
          const int32_t at = byte + index * sizeof(T);
          load_packet<sizeof(T)>(element, filter + at, at < args.filter_bytes);
        });
      } else {
        const int32_t at = byte + lane_cell() * 16;
        load_packet<16>(loaded[j], filter + at, at < args.filter_bytes);
      }
    }
#pragma unroll
    for (int j = 0; j < kWide; ++j) fragments[(task * kWide + j) * kWarp] = words_of(loaded[j]);
  }
  for (int32_t i = threadIdx.x; kGathers && i < chunks * kChunkElements; i += kWarps * kWarp)
    taps[i] = Gathering<T>::offset_and_bits(args, i);
  __syncthreads();

  take_turn();
  const int32_t step = args.by_columns.divide(gridDim.x) * kWarps * Tile::kPixels;
  for (int32_t pixel = (walker * kWarps + warp) * Tile::kPixels; pixel < args.pixels;
       pixel += step) {
    // Too few warps are resident to keep the memory busy with their own loads.
    if (const int32_t next = pixel + step + threadIdx.x % Tile::kPixels; next < args.pixels) {
      const Window window(args, next);
      if (const Tap last(args, args.filter_bytes - args.channel_bytes); window.has(args, last)) {
#pragma unroll 1
        for (int32_t at = threadIdx.x % kWarp / Tile::kPixels * kChunkBytes;
             at < (kGathers ? 1 : args.channel_bytes); at += kChunkBytes * kWarp / Tile::kPixels)
          prefetch_into_l2(window.address(args, last) + at);
      }
    }
    const Windows<Tile::kLanePixels> windows(args, pixel + lane_row());
    const uint4* weights = fragments;
    for (int32_t filter = first_filter; filter < end_filter; filter += Tile::kFilters) {
      const TilePlace place = Tile::place_of(pixel, filter, args.pixels);
      Tile tile;
      for (int32_t chunk = 0; chunk < chunks; ++chunk, weights += kWide * kWarp) {
        Fragment x[1][Tile::kLanePixels];
        if constexpr (kGathers) {
#pragma unroll
          for (int i = 0; i < Tile::kLanePixels; ++i) {
            const char* const corner = args.plan.x + windows.each[i].offset;
            const uint32_t outside = Gathering<T>::outside(args, windows.each[i]);
            x[0][i] = Gathering<T>::fragment([&](int index, Packet<4>& element) {
              const auto [offset, bits] = taps[chunk * kChunkElements + index];
              load_packet<sizeof(T)>(element, corner + offset, (bits & outside) == 0);
            });
          }
        } else {
          const int32_t byte = chunk * kChunkBytes + lane_cell() * 16;
          Chunks<T, 1, Tile::kLanePixels>(args, windows, byte, kChunkBytes).load(args, windows, x);
        }
        tile.multiply(x[0], [&](int j) { return packet_of(weights[j * kWarp]); });
      }
      typename Tile::Epilogue epilogue(args.plan.epilogue, args.plan.filters);
      epilogue.load_residual(place), epilogue.load_parameters(place.channel);
      tile.finish(epilogue, place);
    }
  }
}

}  // namespace ne::cuda
