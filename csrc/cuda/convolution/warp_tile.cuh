// A warp's tile of a dense convolution's result, and the one loop that multiplies on tensor cores.
//
// The filters are dealt to the MMA's columns so that each lane ends up with neighbouring channels.
#pragma once

#include "cuda/common/early_launch.cuh"
#include "cuda/convolution/convolution.h"
#include "cuda/convolution/epilogue.cuh"
#include "cuda/convolution/tuning.h"

namespace ne::cuda {

// A lane's share of one chunk of eight filters, or of half a chunk of sixteen pixels.
using Fragment = Packet<16>;

NE_INLINE int32_t lane_row() { return threadIdx.x % kWarp / 4; }
NE_INLINE int32_t lane_cell() { return threadIdx.x % 4; }

// Tensor cores would cut off the further digits of a float32, which doubles the error.
template <class T>
NE_INLINE Fragment rounded_for_mma(Fragment fragment) {
  if constexpr (std::is_same_v<T, float>) {
#pragma unroll
    for (uint32_t& word : fragment.words) {
#if __CUDA_ARCH__ >= 900  // The older form takes several instructions.
      asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(word) : "f"(__uint_as_float(word)));
#elif __CUDA_ARCH__ >= 800
      asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(__uint_as_float(word)));
#endif
    }
  }
  return fragment;
}

// `upper` and `lower` are two sums each, of pixels that are eight apart. So are a[0] and a[1].
template <class T>
NE_INLINE void mma(float* upper, float* lower, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define NE_MMA(shape_and_types, operands, ...)                                             \
  asm("mma.sync.aligned." shape_and_types ".f32 {%0,%1,%2,%3}," operands ",{%0,%1,%2,%3};" \
      : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])                     \
      : __VA_ARGS__)
#if __CUDA_ARCH__ >= 800
#define NE_WIDE_MMA(name)                                                                    \
  NE_MMA(name, "{%4,%5,%6,%7},{%8,%9}", "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), \
         "r"(b1))
  if constexpr (std::is_same_v<T, __half>) {
    NE_WIDE_MMA("m16n8k16.row.col.f32.f16.f16");
  } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    NE_WIDE_MMA("m16n8k16.row.col.f32.bf16.bf16");
  } else {
    NE_WIDE_MMA("m16n8k8.row.col.f32.tf32.tf32");
  }
#undef NE_WIDE_MMA
#else
  NE_MMA("m16n8k8.row.col.f32.f16.f16", "{%4,%5},{%6}", "r"(a[0]), "r"(a[1]), "r"(b0));
  NE_MMA("m16n8k8.row.col.f32.f16.f16", "{%4,%5},{%6}", "r"(a[2]), "r"(a[3]), "r"(b1));
#endif
#undef NE_MMA
}

// Before sm_80, tensor cores take only float16, and nothing can be staged.
template <class T>
constexpr bool has_dense_kernel(bool is_staged) {
#if __CUDA_ARCH__ >= 800
  return true;
#else
  return std::is_same_v<T, __half> && !is_staged;
#endif
}

template <class T, int kTall, int kWide>
class WarpTile {
  // The epilogue takes at most four MMAs' columns at a time.
  static constexpr int kColumns = kWide < 4 ? kWide : 4, kGroups = kWide / kColumns;
  static constexpr int kWidth = 2 * kColumns * sizeof(T) < 16 ? 2 * kColumns : 16 / sizeof(T);

 public:
  static constexpr int kLanePixels = 2 * kTall, kPixels = 16 * kTall, kFilters = 8 * kWide;
  static constexpr int kQuads = kTall * kWide;  // A lane has four sums of each MMA.
  using Epilogue = ConvolutionEpilogue<T, kLanePixels, kWidth, 2 * kColumns / kWidth>;

  // The tile's filter that lies in this column of the jth MMA.
  static NE_INLINE int32_t filter_of(int j, int column = lane_row()) {
    return 2 * j / kWidth * 4 * kWidth + 2 * j % kWidth + column / 2 * kWidth + column % 2;
  }

  static NE_INLINE TilePlace place_of(int32_t first_pixel, int32_t first_filter, int32_t pixels) {
    return {first_pixel + lane_row(), 8, pixels, first_filter + lane_cell() * kWidth};
  }

  // Adds the products of one chunk. filter(j) gives the fragment for the jth MMA.
  template <class Filter>
  NE_INLINE void multiply(Fragment (&pixels)[kTall][2], Filter&& filter) {
    each_element<kTall, 2>(
        [&](int i, int half) { pixels[i][half] = rounded_for_mma<T>(pixels[i][half]); });
#pragma unroll
    for (int first = 0; first < kWide; first += kColumns) {
      Fragment filters[kColumns];
#pragma unroll
      for (int j = 0; j < kColumns; ++j) filters[j] = rounded_for_mma<T>(filter(first + j));
      // In another order, ptxas would copy the pixels' registers for each MMA.
      each_element<2 * kTall, kColumns>([&](int step, int j) {
        const int half = step / kTall, i = step % kTall;
        mma<T>(pair(2 * i, first + j), pair(2 * i + 1, first + j), pixels[i][half].words,
               filters[j].words[2 * half], filters[j].words[2 * half + 1]);
      });
    }
  }

  // The order of a sum's terms is free, as long as both operands have the same. So lane 4g + q may
  // simply hold the qth 16 bytes of row g of either, which needs neither ldmatrix nor a shuffle.
  template <class Filter>
  NE_INLINE void multiply(const Fragment (&rows)[kLanePixels], Filter&& filter) {
    Fragment pixels[kTall][2];
    each_element<kTall, 2>([&](int i, int half) {
      const uint32_t *upper = rows[2 * i].words + 2 * half,
                     *lower = rows[2 * i + 1].words + 2 * half;
      pixels[i][half] = {{upper[0], lower[0], upper[1], lower[1]}};
    });
    multiply(pixels, filter);
  }

  // Calls put(index, four sums) for each of the lane's quads.
  template <class Put>
  NE_INLINE void hand_over(Put&& put) {
    each_element<kTall, kWide>([&](int i, int j) {
      const float *upper = pair(2 * i, j), *lower = pair(2 * i + 1, j);
      put((i * kWide + j) * kWarp, float4{upper[0], upper[1], lower[0], lower[1]});
    });
  }

  // Adds the sums that `count` warps have handed over, and that lie one after another.
  NE_INLINE void add(const float4* quads, int count) {
#pragma unroll(kQuads <= 2 ? 4 : 1)
    for (int other = 0; other < count; ++other, quads += kQuads * kWarp) {
      each_element<kTall, kWide>([&](int i, int j) {
        float *upper = pair(2 * i, j), *lower = pair(2 * i + 1, j);
        const float4 quad = quads[(i * kWide + j) * kWarp];
        upper[0] += quad.x, upper[1] += quad.y, lower[0] += quad.z, lower[1] += quad.w;
      });
    }
  }

  // The epilogue has loaded what it needs at `place`.
  NE_INLINE void finish(Epilogue& epilogue, TilePlace place) {
    // A loop, so that the activations' code is there only once.
#pragma unroll 1
    for (int group = 1;; ++group) {
      epilogue.apply_and_store(sums_[0], place);
      if (group == kGroups) return;
      place.channel += 8 * kColumns;
      epilogue.load_parameters(place.channel), epilogue.load_residual(place);
      each_element<kLanePixels, 2 * kColumns>(
          [&](int i, int k) { sums_[0][i][k] = sums_[kGroups - 1][i][k]; });
    }
    static_assert(kGroups <= 2);
  }

 private:
  NE_INLINE float* pair(int pixel, int j) { return &sums_[j / kColumns][pixel][j % kColumns * 2]; }

  typename Epilogue::Values sums_[kGroups] = {};
};

}  // namespace ne::cuda
