// A thread's place in the output, and its reads and writes there.
#pragma once

#include "cuda/elementwise_args.h"
#include "cuda/shelf.cuh"
#include "cuda/tuning.h"

namespace ne::cuda {

// A forward kernel's thread starts at this element.
template <class F>
NE_INLINE uint32_t first_index() {
  return (blockIdx.x * tuning::kElementwiseThreads + threadIdx.x) * F::kWidth;
}

// A scatter needs the whole warp.
template <class F>
NE_INLINE bool has_work(const GridArgs<F>& grid, uint32_t index) {
  return index - (F::kRagged ? threadIdx.x % kWarp * F::kWidth : 0) < grid.slab_size;
}

// A mask says which of a thread's elements exist: kMaskBits bits for each slab, slab 0 lowest.
// Whatever a read gives outside its mask is not used.
template <class F, int kSlabs>
class Cursor {
 public:
  using Real = typename F::Real;
  using Source = SourceArgs<F>;
  using Vector = Real[F::kWidth];
  struct Stream {
    Packet<F::kStreamBytes> slabs[kSlabs];
  };

  NE_INLINE Cursor(const GridArgs<F>& grid, uint32_t index)
      : Cursor(grid, index, live_at(grid, index)) {}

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

  NE_INLINE uint32_t mask_of(const Cover& cover) const {
    if (!cover.is_narrow) return live_;
    const int32_t period = grid_.channel_period, covered = cover.covered;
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

  static NE_INLINE uint32_t has(uint32_t mask, int slab, int k = 0) {
    return mask & 1u << (slab * kMaskBits + (F::kRagged ? k : 0));
  }

  NE_INLINE bool is_stream(const Source& source) const { return access(source) == Access::kStream; }

  // Starts an input's loads, if it is a stream.
  NE_INLINE void start_input(Stream& stream, const Source& source, uint32_t mask) const {
    if (!is_stream(source)) return;
    each_packet(source, [&](auto bytes, int slab, const char* address) {
      load_packet<bytes.value>(stream.slabs[slab], address, has(mask, slab));
    });
  }

  NE_INLINE void finish_input(Vector (&values)[kSlabs], const Stream& stream, const Source& source,
                              uint32_t mask) const {
    if (!is_stream(source)) return read(values, source, mask);
    convert(values, stream.slabs, source.dtype);
  }

  // Into a place on the shelf for each slab.
  NE_INLINE void order_stream(Shelf shelf, const Source& source, uint32_t mask) const {
    each_packet(source, [&](auto bytes, int slab, const char* address) {
      if (has(mask, slab)) shelf.from(slab).order<bytes.value>(address);
    });
  }

  // This and gather_input bring any input onto the shelf, in its own type.
  NE_INLINE void order_input(Shelf shelf, const TermArgs<F>& term, uint32_t mask) const {
    if (is_stream(term.x)) order_stream(shelf, term.x, mask);
    const bool is_number = term.x.access == Access::kNumber;
    if (!is_number && !term.cover.is_narrow) return;
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      if (!is_number && has(mask, slab)) continue;
      *shelf.from(slab).as<uint4>() = {term.blank, term.blank, term.blank, term.blank};
    }
  }

  template <int kSize>
  NE_INLINE void start_gather(Packet<4> (&elements)[kSlabs][F::kWidth], const Source& source,
                              const Cover& cover, uint32_t mask, uint32_t blank) const {
    // Most misaligned views still have their elements side by side.
    const bool is_run = source.jumps[0] == kSize && !cover.is_narrow && !has_tail_ &&
                        (left_in_row() >= kWidth || (source.jumps[1] | source.jumps[2]) == 0);
    if (__all_sync(__activemask(), is_run)) {
      const char* first = source.data + offset(source);
      return each_element<kSlabs, kWidth>([&](int s, int k) {
        load_packet<kSize>(elements[s][k], in_slab(first, source, s) + k * kSize, has(mask, s));
      });
    }
    uint32_t offsets[kWidth];
    element_offsets(offsets, source);
    load_elements<kSize>(elements, source, offsets, mask, 0, blank);
  }

  NE_INLINE void gather_input(Shelf shelf, const TermArgs<F>& term, uint32_t mask) const {
    const Source& source = term.x;
    if (source.access == Access::kNumber || is_stream(source)) return;
    const auto gather_as = [&](auto tag) {
      constexpr int kSize = sizeof(typename decltype(tag)::Type);
      if constexpr (kWidth * kSize <= kPlaceBytes) {
        Packet<4> elements[kSlabs][kWidth];
        start_gather<kSize>(elements, source, term.cover, mask, term.blank);
#pragma unroll
        for (int s = 0; s < kSlabs; ++s) shelf.from(s).put(join<kSize>(elements[s]));
      }
    };
    source.dtype < DType::kFloat32 ? gather_as(TypeTag<uint16_t>{}) : gather_as(TypeTag<float>{});
  }

  template <int kCount>
  static NE_INLINE void take_input(Vector (&values)[kCount], Shelf shelf, DType dtype) {
    Packet<kPlaceBytes> packets[kCount];
#pragma unroll
    for (int s = 0; s < kCount; ++s) packets[s] = shelf.from(s).packet();
    convert(values, packets, dtype);
  }

  // The operand at the first element of each slab's vector.
  template <int kCount>
  NE_INLINE void read_one_value(Real (&values)[kCount][1], const Source& source, uint32_t mask,
                                int slab = 0) const {
    read_value_at(values, source, offset(source), mask, slab);
  }

  // The operand at the last element.
  template <int kCount>
  NE_INLINE void read_last_value(Real (&values)[kCount][1], const Source& source, uint32_t mask,
                                 int slab = 0) const {
    read_value_at(values, source, last_offset(source), mask >> (kWidth - 1), slab);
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
      read_last_value(last, source, mask, slab);
      const uint32_t left = left_in_row();
      return fill(values, [&](int s, int k) { return k < left ? first[s][0] : last[s][0]; });
    }
    fill(values, [&](int s, int) { return first[s][0]; });
  }

  NE_INLINE void write(const Source& out, const Vector (&values)[kSlabs], uint32_t mask) const {
    char* const first = out.data + offset(out);
    visit_output_type(out.dtype, [&](auto tag) {
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        store_vector<typename decltype(tag)::Type>(in_slab(first, out, slab), values[slab],
                                                   has(mask, slab));
      }
    });
  }

  // This and scatter are for a whole warp to call together.
  NE_INLINE bool must_scatter(const Source& out) const {
    return __any_sync(kAllLanes, access(out) == Access::kGather);
  }

  // Writes element by element. The lanes first trade elements, so that neighbours write neighbours.
  NE_INLINE void scatter(const Source& out, const Vector (&values)[kSlabs], Shelf shelf) const {
    const uint32_t lane = threadIdx.x % kWarp;
    visit_output_type(out.dtype, [&](auto tag) {
      using T = typename decltype(tag)::Type;
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab)
        *shelf.from(slab).as<uint4>() = pack<T>(values[slab]);
      __syncwarp();
#pragma unroll 1
      for (uint32_t element = lane; element < kWarp * kWidth; element += kWarp) {
        const uint32_t owner = element / kWidth, k = element % kWidth;
        const uint32_t mask = __shfl_sync(kAllLanes, live_, owner) >> k;
        char* const first = out.data + offset_at(out, index_ - lane * kWidth + element);
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab) {
          const T value = shelf.of_lane(owner).from(slab).template as<T>()[k];
          if (has(mask, slab)) *reinterpret_cast<T*>(in_slab(first, out, slab)) = value;
        }
      }
    });
  }

  NE_INLINE uint32_t left_in_row() const { return (row_ + 1) * grid_.row_size - index_; }

  // The first slab's vector, whatever the operand's strides.
  NE_INLINE void read_anyhow(Vector& values, const Source& source, uint32_t mask) const {
    Vector gathered[1];
    gather(gathered, source, mask, 0);
#pragma unroll
    for (int k = 0; k < kWidth; ++k) values[k] = gathered[0][k];
  }

  NE_INLINE uint32_t offset(const Source& source) const {
    if constexpr (F::kGeneral) return offset_at(source, index_);
    return index_ * source.jumps[0] + row_ * source.jumps[1] + plane_ * source.jumps[2];
  }

  template <class Pointer>
  static NE_INLINE Pointer in_slab(Pointer first, const Source& source, uint32_t slab) {
    return first + uint64_t{slab} * source.slab_stride;
  }

  NE_INLINE void element_offsets(uint32_t (&offsets)[F::kWidth], const Source& source) const {
    // Otherwise the quotients of all elements would stay in registers through the kernel.
    uint32_t index = index_;
    hide_from_optimizer(index);
    if (grid_.row_size >= kWidth) {
      const uint32_t step = source.jumps[0], left = left_in_row(), in_row = offset(source);
      const uint32_t in_next = offset_at(source, index + kWidth - 1) - (kWidth - 1) * step;
#pragma unroll
      for (int k = 0; k < kWidth; ++k) offsets[k] = (k < left ? in_row : in_next) + k * step;
    } else {
#pragma unroll
      for (int k = 0; k < kWidth; ++k) offsets[k] = offset_at(source, index + k);
    }
  }

  NE_INLINE uint32_t last_offset(const Source& source) const {
    return offset_at(source, index_ + kWidth - 1);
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
      left = max(left, 0) - grid.slab_step;
    }
    return mask;
  }

  static NE_INLINE uint32_t live_at(const GridArgs<F>& grid, uint32_t index) {
    if (F::kRagged && index >= grid.slab_size) return 0;
    return mask_below(grid, index - grid.below[1].divide(index) * grid.sample_share, grid.cut_run);
  }

  NE_INLINE Access access(const Source& source) const {
    return has_tail_ && source.access != Access::kNumber ? Access::kGather : source.access;
  }

  NE_INLINE uint32_t offset_at(const Source& source, uint32_t index) const {
    uint32_t bytes = index * source.jumps[0];
    const int rank = F::kGeneral ? grid_.rank : F::kRank;
#pragma unroll(F::kGeneral ? 1 : F::kRank)
    for (int d = 1; d < rank; ++d) bytes += grid_.below[d - 1].divide(index) * source.jumps[d];
    return bytes;
  }

  template <int kCount, int kBytes>
  static NE_INLINE void convert(Vector (&values)[kCount], const Packet<kBytes> (&packets)[kCount],
                                DType dtype) {
    const auto convert_from = [&](auto tag) {
#pragma unroll
      for (int s = 0; s < kCount; ++s) unpack<typename decltype(tag)::Type>(values[s], packets[s]);
    };
    if constexpr (kIsDouble<Real>) {
      if (dtype == DType::kFloat64) return convert_from(TypeTag<double>{});
    }
    if constexpr (kWidth * sizeof(float) <= kBytes) {
      if (dtype == DType::kFloat32) return convert_from(TypeTag<float>{});
    }
    if (dtype == DType::kFloat16) return convert_from(TypeTag<__half>{});
    convert_from(TypeTag<__nv_bfloat16>{});
  }

  template <class Visitor>
  static NE_INLINE void visit_output_type(DType dtype, Visitor&& visitor) {
    const auto if_it_fits = [&](auto tag) {
      if constexpr (kWidth * sizeof(typename decltype(tag)::Type) <= 16) visitor(tag);
    };
    if (dtype == DType::kUInt8) return if_it_fits(TypeTag<uint8_t>{});
    if (kIsDouble<Real> && dtype == DType::kFloat64) return if_it_fits(TypeTag<Real>{});
    visit_tuned_type(dtype, if_it_fits);
  }

  // Calls body(bytes as a constant, slab, address) for each vector of a stream.
  template <class Body>
  NE_INLINE void each_packet(const Source& source, Body&& body) const {
    const char* first = source.data + offset(source);
    const auto each_of = [&](auto tag) {
      constexpr int kBytes = kWidth * sizeof(typename decltype(tag)::Type);
      if constexpr (kBytes <= F::kStreamBytes) {
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab) {
          body(std::integral_constant<int, kBytes>{}, slab, in_slab(first, source, slab));
        }
      }
    };
    if (kWidth == 8 || source.dtype < DType::kFloat32) return each_of(TypeTag<uint16_t>{});
    if (kIsDouble<Real> && source.dtype == DType::kFloat64) return each_of(TypeTag<double>{});
    each_of(TypeTag<float>{});
  }

  template <int kCount, class ValueAt>
  static NE_INLINE void fill(Vector (&values)[kCount], ValueAt&& value_at) {
    each_element<kCount, kWidth>([&](int s, int k) { values[s][k] = value_at(s, k); });
  }

  template <int kCount>
  static NE_INLINE void read_value_at(Real (&values)[kCount][1], const Source& source,
                                      uint32_t offset, uint32_t mask, int slab) {
    if (source.access != Access::kNumber) return load(values, source, offset, mask, slab);
#pragma unroll
    for (auto& value : values) value[0] = source.number;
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

  template <int kSize, int kCount>
  static NE_INLINE void load_elements(Packet<4> (&elements)[kCount][kWidth], const Source& source,
                                      const uint32_t (&offsets)[kWidth], uint32_t mask, int slab,
                                      uint32_t blank = 0) {
    each_element<kWidth, kCount>([&](int k, int s) {
      const char* address = in_slab(source.data + offsets[k], source, slab + s);
      load_packet<kSize>(elements[s][k], address, has(mask, slab + s, k), blank);
    });
  }

  template <int kCount>
  NE_INLINE void gather(Vector (&values)[kCount], const Source& source, uint32_t mask,
                        int slab) const {
    uint32_t offsets[kWidth];
    element_offsets(offsets, source);
    visit_tuned_type(source.dtype, [&](auto tag) {
      using T = typename decltype(tag)::Type;
      Packet<4> elements[kCount][kWidth];
      load_elements<sizeof(T)>(elements, source, offsets, mask, slab);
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
