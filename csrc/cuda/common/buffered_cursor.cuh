// A BufferedCursor adds the reads and writes that pass through the thread's SharedBuffer.
#pragma once

#include "cuda/common/cursor.cuh"
#include "cuda/common/shared_buffer.cuh"

namespace ne::cuda {

template <class F, int kSlabs>
class BufferedCursor : public Cursor<F, kSlabs> {
  using Base = Cursor<F, kSlabs>;

 public:
  using Base::access, Base::Base, Base::has, Base::in_slab, Base::is_stream, Base::kWidth;
  using typename Base::Source, typename Base::Vector;

  // Starts an asynchronous copy of each slab's vector into a cell of its own.
  NE_INLINE void start_stream_copy(SharedBuffer buffer, const Source& source, uint32_t mask) const {
    this->each_packet(source, [&](auto bytes, int slab, const char* address) {
      if (has(mask, slab)) buffer.from(slab).start_copy<bytes.value>(address);
    });
  }

  // Together, this and gather_input bring any input into the buffer, unconverted. This one copies
  // streams and writes the fill bits, and gather_input loads all other tensors.
  NE_INLINE void start_input_copy(SharedBuffer buffer, const TermArgs<F>& term,
                                  uint32_t mask) const {
    if (is_stream(term.x)) start_stream_copy(buffer, term.x, mask);
    const bool is_number = term.x.access == Access::kNumber;
    if (!is_number && !term.channels.is_narrow) return;
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      if (!is_number && has(mask, slab)) continue;
      *buffer.from(slab).as<uint4>() = {term.fill_bits, term.fill_bits, term.fill_bits,
                                        term.fill_bits};
    }
  }

  NE_INLINE void gather_input(SharedBuffer buffer, const TermArgs<F>& term, uint32_t mask) const {
    const Source& source = term.x;
    if (source.access == Access::kNumber || is_stream(source)) return;
    const auto gather_as = [&](auto tag) {
      constexpr int kSize = sizeof(typename decltype(tag)::Type);
      if constexpr (kWidth * kSize <= kCellBytes) {
        Packet<4> elements[kSlabs][F::kWidth];
        this->template start_gather<kSize>(elements, source, term.channels, mask, term.fill_bits);
#pragma unroll
        for (int s = 0; s < kSlabs; ++s) buffer.from(s).put(join<kSize>(elements[s]));
      }
    };
    source.dtype < DType::kFloat32 ? gather_as(TypeTag<uint16_t>{}) : gather_as(TypeTag<float>{});
  }

  template <int kCount>
  static NE_INLINE void take_input(Vector (&values)[kCount], SharedBuffer buffer, DType dtype) {
    Packet<kCellBytes> packets[kCount];
#pragma unroll
    for (int s = 0; s < kCount; ++s) packets[s] = buffer.from(s).packet();
    Base::convert(values, packets, dtype);
  }

  // All threads of a warp must call this together, and likewise scatter.
  NE_INLINE bool must_scatter(const Source& out) const {
    return __any_sync(kAllLanes, access(out) == Access::kGather);
  }

  // Writes element by element. The warp's threads first trade elements through their buffers, so
  // that neighbouring threads write neighbouring addresses.
  NE_INLINE void scatter(const Source& out, const Vector (&values)[kSlabs],
                         SharedBuffer buffer) const {
    const uint32_t lane = threadIdx.x % kWarp;
    Base::visit_output_type(out.dtype, [&](auto tag) {
      using T = typename decltype(tag)::Type;
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) buffer.from(slab).put(pack<T>(values[slab]));
      __syncwarp();
#pragma unroll 1
      for (uint32_t element = lane; element < kWarp * kWidth; element += kWarp) {
        const uint32_t owner = element / kWidth, k = element % kWidth;
        const uint32_t mask = __shfl_sync(kAllLanes, this->live(), owner) >> k;
        char* const first =
            out.data + this->offset_at(out, this->index() - lane * kWidth + element);
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab) {
          const T value = buffer.of_lane(owner).from(slab).template as<T>()[k];
          if (has(mask, slab)) *reinterpret_cast<T*>(in_slab(first, out, slab)) = value;
        }
      }
    });
  }
};

}  // namespace ne::cuda
