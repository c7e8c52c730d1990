// A Cursor reads a thread's vectors into registers, and writes its results. A read may return
// anything for the elements outside its mask, so callers must not use those.
#pragma once

#include "cuda/common/position.cuh"

namespace ne::cuda {

template <class F, int kSlabs>
class Cursor : public Position<F, kSlabs> {
  using Base = Position<F, kSlabs>;

 public:
  using Base::access, Base::element_offsets, Base::has, Base::in_slab, Base::is_stream,
      Base::kWidth, Base::offset;
  using Real = typename F::Real;
  using Source = SourceArgs<F>;
  using Vector = Real[F::kWidth];
  struct Stream {
    Packet<F::kStreamBytes> slabs[kSlabs];
  };

  NE_INLINE Cursor(const GridArgs<F>& grid, uint32_t index) : Base(grid, index) {}
  NE_INLINE Cursor(const GridArgs<F>& grid, uint32_t index, uint32_t live)
      : Base(grid, index, live) {}

  // Starts an input's loads if its access is kStream. finish_input then gives any input's values.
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

  // Starts to load an input element by element. Elements outside the mask get the fill bits.
  template <int kSize>
  NE_INLINE void start_gather(Packet<4> (&elements)[kSlabs][F::kWidth], const Source& source,
                              const ChannelRange& channels, uint32_t mask,
                              uint32_t fill_bits) const {
    // Most misaligned views still have their elements side by side.
    if (__all_sync(__activemask(), !channels.is_narrow && this->is_run(source, kSize))) {
      const char* first = source.data + offset(source);
      return each_element<kSlabs, kWidth>([&](int s, int k) {
        load_packet<kSize>(elements[s][k], in_slab(first, source, s) + k * kSize, has(mask, s));
      });
    }
    uint32_t offsets[F::kWidth];
    element_offsets(offsets, source);
    load_elements<kSize>(elements, source, offsets, mask, 0, fill_bits);
  }

  // Reads the operand at the first element of each slab's vector.
  template <int kCount>
  NE_INLINE void read_one_value(Real (&values)[kCount][1], const Source& source, uint32_t mask,
                                int slab = 0) const {
    read_value_at(values, source, offset(source), mask, slab);
  }

  // Reads the operand at the last element of each slab's vector.
  template <int kCount>
  NE_INLINE void read_last_value(Real (&values)[kCount][1], const Source& source, uint32_t mask,
                                 int slab = 0) const {
    read_value_at(values, source, this->last_offset(source), mask >> (kWidth - 1), slab);
  }

  // Reads kCount slabs, from the given one on.
  template <int kCount>
  NE_INLINE void read(Vector (&values)[kCount], const Source& source, uint32_t mask,
                      int slab = 0) const {
    const Access how = access(source);
    if (!F::kScalar && (how == Access::kStream || how == Access::kVector)) {
      return load(values, source, offset(source), mask, slab);
    }
    if (F::kUnaligned && how == Access::kGather) return gather(values, source, mask, slab);
    Real first[kCount][1], last[kCount][1];
    read_one_value(first, source, mask, slab);
    if (F::kUnaligned && how == Access::kStep) {
      read_last_value(last, source, mask, slab);
      const uint32_t left = this->left_in_row();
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

  // A sector that is only partly written must first be read from memory. If that read waits until
  // the cache evicts the sector, it stalls the writes, so it is started before the inputs' loads.
  NE_INLINE void prefetch_split_sectors(const Source& out) const {
    const auto prefetch = [&](uint32_t k, uint32_t edge) {
      if (k >= kWidth) return;
      const char* const first = out.data + this->offset_at(out, this->index() + k);
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        const char* const address = in_slab(first, out, slab);
        if (has(this->live(), slab, k) &&
            (reinterpret_cast<uintptr_t>(address) + edge) % kSectorBytes != 0) {
          prefetch_into_l2(address);
        }
      }
    };
    prefetch(this->until_row_start(), 0);
    prefetch(this->left_in_row() - 1, /*the element's bytes*/ out.jumps[0]);
  }

  // Reads the first slab's vector element by element, which works for any strides.
  NE_INLINE void read_anyhow(Vector& values, const Source& source, uint32_t mask) const {
    Vector gathered[1];
    gather(gathered, source, mask, 0);
#pragma unroll
    for (int k = 0; k < kWidth; ++k) values[k] = gathered[0][k];
  }

 protected:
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

 private:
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

  // Loads kLength consecutive elements from each of kCount slabs.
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
    if constexpr (F::kScalar) {
      visit_any_type(source.dtype, load_as);
    } else {
      visit_tuned_type(source.dtype, load_as);
    }
  }

  template <int kSize, int kCount>
  static NE_INLINE void load_elements(Packet<4> (&elements)[kCount][F::kWidth],
                                      const Source& source, const uint32_t (&offsets)[F::kWidth],
                                      uint32_t mask, int slab, uint32_t fill_bits = 0) {
    each_element<kWidth, kCount>([&](int k, int s) {
      const char* address = in_slab(source.data + offsets[k], source, slab + s);
      load_packet<kSize>(elements[s][k], address, has(mask, slab + s, k), fill_bits);
    });
  }

  template <int kCount>
  NE_INLINE void gather(Vector (&values)[kCount], const Source& source, uint32_t mask,
                        int slab) const {
    uint32_t offsets[F::kWidth];
    element_offsets(offsets, source);
    visit_tuned_type(source.dtype, [&](auto tag) {
      using T = typename decltype(tag)::Type;
      Packet<4> elements[kCount][F::kWidth];
      load_elements<sizeof(T)>(elements, source, offsets, mask, slab);
      fill(values, [&](int s, int k) { return first_of<T, Real>(elements[s][k]); });
    });
  }
};

}  // namespace ne::cuda
