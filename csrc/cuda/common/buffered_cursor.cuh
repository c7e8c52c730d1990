// A thread's reads and writes that go by way of its shelf.
#pragma once

#include "cuda/common/cursor.cuh"
#include "cuda/common/shared_buffer.cuh"

namespace ne::cuda {

template <class F, int kSlabs>
class ShelfCursor : public Cursor<F, kSlabs> {
  using Base = Cursor<F, kSlabs>;

 public:
  using Base::access, Base::Base, Base::has, Base::in_slab, Base::is_stream, Base::kWidth;
  using typename Base::Source, typename Base::Vector;

  // Into a place on the shelf for each slab.
  NE_INLINE void order_stream(Shelf shelf, const Source& source, uint32_t mask) const {
    this->each_packet(source, [&](auto bytes, int slab, const char* address) {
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

  NE_INLINE void gather_input(Shelf shelf, const TermArgs<F>& term, uint32_t mask) const {
    const Source& source = term.x;
    if (source.access == Access::kNumber || is_stream(source)) return;
    const auto gather_as = [&](auto tag) {
      constexpr int kSize = sizeof(typename decltype(tag)::Type);
      if constexpr (kWidth * kSize <= kPlaceBytes) {
        Packet<4> elements[kSlabs][F::kWidth];
        this->template start_gather<kSize>(elements, source, term.cover, mask, term.blank);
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
    Base::convert(values, packets, dtype);
  }

  // This and scatter are for a whole warp to call together.
  NE_INLINE bool must_scatter(const Source& out) const {
    return __any_sync(kAllLanes, access(out) == Access::kGather);
  }

  // Writes element by element. The lanes first trade elements, so that neighbours write neighbours.
  NE_INLINE void scatter(const Source& out, const Vector (&values)[kSlabs], Shelf shelf) const {
    const uint32_t lane = threadIdx.x % kWarp;
    Base::visit_output_type(out.dtype, [&](auto tag) {
      using T = typename decltype(tag)::Type;
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) shelf.from(slab).put(pack<T>(values[slab]));
      __syncwarp();
#pragma unroll 1
      for (uint32_t element = lane; element < kWarp * kWidth; element += kWarp) {
        const uint32_t owner = element / kWidth, k = element % kWidth;
        const uint32_t mask = __shfl_sync(kAllLanes, this->live(), owner) >> k;
        char* const first =
            out.data + this->offset_at(out, this->index() - lane * kWidth + element);
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab) {
          const T value = shelf.of_lane(owner).from(slab).template as<T>()[k];
          if (has(mask, slab)) *reinterpret_cast<T*>(in_slab(first, out, slab)) = value;
        }
      }
    });
  }
};

}  // namespace ne::cuda
