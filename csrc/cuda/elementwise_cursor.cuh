// A thread's place in the output, and its reads and writes there.
#pragma once

#include "cuda/elementwise_args.h"
#include "cuda/packet.cuh"

namespace ne::cuda {

// A mask says which of a thread's elements exist: kMaskBits bits for each slab, slab 0 lowest.
// Whatever a read gives outside its mask is not used.
template <class F, int kSlabs>
class Cursor {
 public:
  using Real = typename F::Real;
  using Source = SourceArgs<F>;
  using Vector = Real[F::kWidth];
  using Stream = Packet<F::kStreamBytes>[kSlabs];

  NE_INLINE Cursor(const GridArgs<F>& grid, uint32_t index)
      : Cursor(grid, index, mask_below(grid, index, grid.numel)) {}

  NE_INLINE Cursor(const GridArgs<F>& grid, uint32_t index, uint32_t live)
      : grid_(grid), index_(index), live_(live) {
    hide_from_optimizer(live_);
    // The one vector that hangs over the output's end cannot use wide accesses.
    if constexpr (F::kRagged) has_tail_ = __popc(live_) % kWidth != 0;
    if constexpr (!F::kGeneral) {
      row_ = grid.below[0].divide(index), plane_ = grid.below[1].divide(index);
      hide_from_optimizer(row_), hide_from_optimizer(plane_);
    }
  }

  NE_INLINE uint32_t live() const { return live_; }

  NE_INLINE uint32_t mask_of(const TermArgs<F>& term) const {
    if (!term.is_narrow) return live_;
    const int32_t period = grid_.channel_period, covered = term.covered;
    if (period == 0) return mask_below(grid_, index_, covered);
    // Each period that the vector meets begins with `covered` elements.
    int32_t start = grid_.by_channel_period.divide(index_) * period - index_;
    uint32_t bits = lowest_bits(start + covered);
    while (F::kRagged && (start += period) < kWidth) {
      bits |= lowest_bits(start + covered) & ~lowest_bits(start);
    }
    constexpr uint32_t kEverySlab = ((uint64_t{1} << kSlabs * kMaskBits) - 1) / kWholeVector;
    return bits * kEverySlab & live_;
  }

  static NE_INLINE bool has(uint32_t mask, int slab, int k = 0) {
    return mask & 1u << (slab * kMaskBits + (F::kRagged ? k : 0));
  }

  // Starts an input's loads; finish_input waits for them.
  NE_INLINE void start_input(Stream& stream, const Source& source, uint32_t mask) const {
    if (access(source) != Access::kStream) return;
    const char* first = source.data + offset(source);
    const auto load = [&](auto tag) {
      constexpr int kBytes = kWidth * sizeof(typename decltype(tag)::Type);
      if constexpr (kBytes <= F::kStreamBytes) {
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab) {
          load_packet<kBytes>(stream[slab], in_slab(first, source, slab), has(mask, slab));
        }
      }
    };
    if (kWidth == 8 || source.dtype < DType::kFloat32) {
      load(TypeTag<uint16_t>{});
    } else if (kIsDouble<Real> && source.dtype == DType::kFloat64) {
      load(TypeTag<double>{});
    } else {
      load(TypeTag<float>{});
    }
  }

  NE_INLINE void finish_input(Vector (&values)[kSlabs], const Stream& stream, const Source& source,
                              uint32_t mask) const {
    if (access(source) != Access::kStream) return read(values, source, mask);
    const auto convert = [&](auto tag) {
      using T = typename decltype(tag)::Type;
      if constexpr (kWidth * sizeof(T) <= F::kStreamBytes) {
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab) unpack<T>(values[slab], stream[slab]);
      } else {
        __builtin_unreachable();
      }
    };
    if (kIsDouble<Real> && source.dtype == DType::kFloat64) return convert(TypeTag<double>{});
    visit_tuned_type(source.dtype, convert);
  }

  // For an operand whose access is_one_value: the value that serves each slab's vector.
  template <int kCount>
  NE_INLINE void read_one_value(Real (&values)[kCount][1], const Source& source, uint32_t mask,
                                int slab = 0) const {
    if (source.access == Access::kNumber) {
#pragma unroll
      for (auto& value : values) value[0] = source.number;
    } else {
      load(values, source, offset(source), mask, slab);
    }
  }

  // Reads kCount slabs, from the given one on.
  template <int kCount>
  NE_INLINE void read(Vector (&values)[kCount], const Source& source, uint32_t mask,
                      int slab = 0) const {
    const Access how = access(source);
    if (!F::kGeneral && (how == Access::kStream || how == Access::kVector)) {
      return load(values, source, offset(source), mask, slab);
    }
    if (F::kRagged && how == Access::kGather) return gather(values, source, mask, slab);
    Real first[kCount][1], last[kCount][1];
    read_one_value(first, source, mask, slab);
    if (F::kRagged && how == Access::kStep) {
      load(last, source, offset_at(source, index_ + kWidth - 1), mask, slab);
      const uint32_t left = left_in_row();
      return fill(values, [&](int s, int k) { return k < left ? first[s][0] : last[s][0]; });
    }
    fill(values, [&](int s, int) { return first[s][0]; });
  }

  // Makes `values`, which hold the operand at the slab before, hold it at this one.
  NE_INLINE void advance(Vector (&values)[1], const Source& source, uint32_t mask, int slab) const {
    if (source.slab_stride != 0) read(values, source, mask, slab);
  }

  NE_INLINE void write(const Source& out, const Vector (&values)[kSlabs], uint32_t mask) const {
    char* const first = out.data + offset(out);
    const auto store = [&](auto tag) {
      using T = typename decltype(tag)::Type;
      if constexpr (kWidth * sizeof(T) <= 16) {
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab) {
          if (has(mask, slab, kWidth - 1)) store_vector<T>(in_slab(first, out, slab), values[slab]);
        }
        if (!has_tail_) return;
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab) {
          T* const elements = reinterpret_cast<T*>(in_slab(first, out, slab));
#pragma unroll
          for (int k = 0; k < kWidth - 1; ++k) {
            if (has(mask, slab, k)) elements[k] = round_to<T>(values[slab][k]);
          }
        }
      }
    };
    if (out.dtype == DType::kUInt8) {
      store(TypeTag<uint8_t>{});
    } else if (kIsDouble<Real> && out.dtype == DType::kFloat64) {
      store(TypeTag<Real>{});
    } else {
      visit_tuned_type(out.dtype, store);
    }
  }

 private:
  static constexpr int kWidth = F::kWidth;
  static constexpr int kMaskBits = F::kRagged ? kWidth : 1;
  static constexpr uint32_t kWholeVector = (1u << kMaskBits) - 1;
  static_assert(kSlabs * kMaskBits <= 32);

  static NE_INLINE uint32_t lowest_bits(int32_t count) {
    return F::kRagged ? (1u << max(min(count, kMaskBits), 0)) - 1 : count > 0;
  }

  static NE_INLINE uint32_t mask_below(const GridArgs<F>& grid, int32_t index, int32_t end) {
    int32_t left = end - index;
    uint32_t mask = 0;
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      mask |= lowest_bits(left) << slab * kMaskBits;
      left = max(left, 0) - grid.slab_size;
    }
    return mask;
  }

  NE_INLINE Access access(const Source& source) const {
    return has_tail_ && source.access != Access::kNumber ? Access::kGather : source.access;
  }

  NE_INLINE uint32_t left_in_row() const { return (row_ + 1) * grid_.row_size - index_; }

  NE_INLINE uint32_t offset_at(const Source& source, uint32_t index) const {
    uint32_t bytes = index * source.jumps[0];
    const int rank = F::kGeneral ? grid_.rank : F::kRank;
#pragma unroll(F::kGeneral ? 1 : F::kRank)
    for (int d = 1; d < rank; ++d) bytes += grid_.below[d - 1].divide(index) * source.jumps[d];
    return bytes;
  }

  NE_INLINE uint32_t offset(const Source& source) const {
    if constexpr (F::kGeneral) return offset_at(source, index_);
    return index_ * source.jumps[0] + row_ * source.jumps[1] + plane_ * source.jumps[2];
  }

  template <class Pointer>
  static NE_INLINE Pointer in_slab(Pointer first, const Source& source, uint32_t slab) {
    return first + uint64_t{slab} * source.slab_stride;
  }

  template <int kCount, class ValueAt>
  static NE_INLINE void fill(Vector (&values)[kCount], ValueAt&& value_at) {
#pragma unroll
    for (int s = 0; s < kCount; ++s) {
#pragma unroll
      for (int k = 0; k < kWidth; ++k) values[s][k] = value_at(s, k);
    }
  }

  // kLength consecutive elements in each of kCount slabs.
  template <int kCount, int kLength>
  static NE_INLINE void load(Real (&values)[kCount][kLength], const Source& source, uint32_t offset,
                             uint32_t mask, int slab) {
    const char* first = source.data + offset;
    const auto load_as = [&](auto tag) {
      using T = typename decltype(tag)::Type;
      constexpr int kBytes = kLength * sizeof(T);
      Packet<kBytes> packets[kCount];
#pragma unroll
      for (int s = 0; s < kCount; ++s) {
        load_packet<kBytes>(packets[s], in_slab(first, source, slab + s), has(mask, slab + s));
      }
#pragma unroll
      for (int s = 0; s < kCount; ++s) unpack<T>(values[s], packets[s]);
    };
    if constexpr (F::kGeneral) {
      visit_any_type(source.dtype, load_as);
    } else {
      visit_tuned_type(source.dtype, load_as);
    }
  }

  template <int kCount>
  NE_INLINE void gather(Vector (&values)[kCount], const Source& source, uint32_t mask,
                        int slab) const {
    // Otherwise the quotients of all elements would stay in registers through the kernel.
    uint32_t index = index_;
    hide_from_optimizer(index);
    uint32_t offsets[kWidth];
    if (grid_.row_size >= kWidth) {
      const uint32_t step = source.jumps[0], left = left_in_row(), in_row = offset(source);
      const uint32_t in_next = offset_at(source, index + kWidth - 1) - (kWidth - 1) * step;
#pragma unroll
      for (int k = 0; k < kWidth; ++k) offsets[k] = (k < left ? in_row : in_next) + k * step;
    } else {
#pragma unroll
      for (int k = 0; k < kWidth; ++k) offsets[k] = offset_at(source, index + k);
    }
    visit_tuned_type(source.dtype, [&](auto tag) {
      using T = typename decltype(tag)::Type;
      Packet<4> elements[kCount][kWidth];
#pragma unroll
      for (int k = 0; k < kWidth; ++k) {
#pragma unroll
        for (int s = 0; s < kCount; ++s) {
          const char* address = in_slab(source.data + offsets[k], source, slab + s);
          load_packet<sizeof(T)>(elements[s][k], address, has(mask, slab + s, k));
        }
      }
      fill(values, [&](int s, int k) { return first_of<T, Real>(elements[s][k]); });
    });
  }

  const GridArgs<F>& grid_;
  const uint32_t index_;
  uint32_t live_;
  uint32_t row_ = 0, plane_ = 0;  // that the first element is in
  bool has_tail_ = false;
};

}  // namespace ne::cuda
