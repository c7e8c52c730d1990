// The row kernel computes activation(sum of x * scale + bias) along rows, such as the 14x14 maps of
// NCHW or the pixels of channels_last. A row's scales and biases are often just a vector or two,
// whereas the generic kernel would fill a tile with them.
#include "cpu/common/parallel.h"
#include "cpu/elementwise/elementwise.h"
#include "cpu/elementwise/row_terms.h"

namespace ne::cpu::CPU_CAPABILITY {
#if defined(CPU_CAPABILITY_AVX2) || defined(CPU_CAPABILITY_AVX512)
namespace {

struct Identity {
  Floats operator()(Floats x) const { return x; }
};

// Stores what compute(i, low, high) gives for each chunk of a row. Here, a bare loop only
// scales and shifts a single input.
template <bool kIsBare, class T, class Compute>
void compute_row(T* to, int64_t columns, const Compute& compute) {
  Floats low, high;
  // The delayed stores below cost a bare loop 7%, but save as much with a costly activation.
  if (kIsBare && columns % kChunk<float> == 0) {
    for (int64_t i = 0; i < columns; i += kChunk<float>) {
      compute(i, low, high);
      store_chunk(to + i, low, high);
    }
    return;
  }
  // The last chunk overlaps its neighbour, and the target may be an input, so each chunk is stored
  // only after the next one has been read.
  const int64_t last = columns - kChunk<float>;
  compute(0, low, high);
  for (int64_t i = 0; i < last; i += kChunk<float>) {
    const Floats ready_low = low, ready_high = high;
    compute(std::min(i + kChunk<float>, last), low, high);
    if constexpr (!kIsBare) prefetch_ahead(to + i, kChunk<float>);
    store_chunk(to + i, ready_low, ready_high);
  }
  store_chunk(to + last, low, high);
}

template <class T, class Activate, class... Rest>
NE_LOOP void sum_rows(const Block out, Activate activate, RowTerm<T> lead, Rest... rest) {
  T* to = reinterpret_cast<T*>(out.data);
  for (int64_t row = 0; row < out.rows; ++row, to += out.row_stride) {
    compute_row</*kIsBare=*/false>(to, out.columns, [&](int64_t i, Floats& low, Floats& high) {
      prefetch_ahead(lead.x + i, kChunk<float>);
      low = lead.at(i), high = lead.at(i + Floats::size());
      (rest.add_chunk(i, low, high), ...);
      low = activate(low), high = activate(high);
    });
    lead.next_row(), (rest.next_row(), ...);
  }
}

// Computes a lone term with one scale and one bias for each row, which stay in registers.
template <class T, class Activate>
NE_LOOP void scale_rows(const Block out, Activate activate, RowTerm<T> term) {
  // As in the plain kernel, a bare loop is best left to the hardware's prefetcher.
  constexpr bool kIsBare = std::is_same_v<Activate, Identity>;
  T* to = reinterpret_cast<T*>(out.data);
  for (int64_t row = 0; row < out.rows; ++row, to += out.row_stride, term.next_row()) {
    const T* const x = term.x;
    const auto at = [&, x, scale = term.scale.at(0), bias = term.bias.at(0)](int64_t i) {
      return activate(at::vec::fmadd(load_vector<float>(x + i), scale, bias));
    };
    compute_row<kIsBare>(to, out.columns, [&](int64_t i, Floats& low, Floats& high) {
      if constexpr (!kIsBare) prefetch_ahead(x + i, kChunk<float>);
      low = at(i), high = at(i + Floats::size());
    });
  }
}

template <class T>
void run_rows(const ElementwisePlan& plan) {
  const int64_t row = plan.geometry.sizes[0];
  const int64_t rows = std::min(ceil_div(tuning::kLongTile, row), ScaleOrBiasReader::kMostRows);
  const Tiles tiles(plan.geometry, rows * row, /*several_rows=*/true);
  const int count = plan.terms.size();
  const auto activation = narrowed<float>(plan.activation);
  const int64_t grain = ceil_div(tuning::kGrain, tiles.full_size() * count);
  parallel_for(0, tiles.count(), grain, [&](int64_t first, int64_t end) {
    ScaleOrBiasReader scales[tuning::kTermsPerPass], biases[tuning::kTermsPerPass];
    RowTerm<T> terms[tuning::kTermsPerPass];
    Tiles tile = tiles;
    tile.seek(first);
    // Terms that are passed as separate arguments stay in registers. On two AMD Turin cores, a
    // RowTermList takes 1.2 to 1.7 times as long for two or three terms in half precision, and the
    // same time in float32.
    const auto sum_tile = [&](auto f) {
      const Block out = tile.block(0);
      const RowTerm<T>& lead = terms[0];
      if (count == 1 && lead.scale.index_mask == 0 && lead.bias.index_mask == 0)
        return scale_rows(out, f, lead);
      if (count == 1) return sum_rows(out, f, lead);
      if (count == 2 && plan.terms[1].is_plain())
        return sum_rows(out, f, lead, PlainRowTerm<T>{terms[1].x, terms[1].row_step});
      // With any other activation, these loops would save too little to be worth their compile
      // time.
      if constexpr (std::is_same_v<decltype(f), Identity> ||
                    std::is_same_v<decltype(f), math::Relu>) {
        if (count == 2) return sum_rows(out, f, lead, terms[1]);
        if (count == 3) return sum_rows(out, f, lead, terms[1], terms[2]);
      }
      sum_rows(out, f, lead, RowTermList<T>{terms + 1, terms + count});
    };
    for (int64_t i = first; i < end; ++i, tile.next()) {
      for (int t = 0; t < count; ++t) {
        const TermPlan& term = plan.terms[t];
        const Block x = tile.block(term.x.operand);
        terms[t] = {reinterpret_cast<T*>(x.data), x.row_stride, scales[t].read(term.scale, tile),
                    biases[t].read(term.bias, tile), static_cast<float>(term.coeff)};
      }
      if (activation.is_identity()) sum_tile(Identity());
      visit_activation<Floats, /*kWithPower=*/false>(activation, sum_tile);
    }
  });
}

bool suits_rows(const ElementwisePlan& plan) {
  const Geometry& geometry = plan.geometry;
  const auto is_like_out = [&](const Operand& operand) {
    return operand.strides[0] == 1 && operand.dtype == plan.out().dtype;
  };
  const auto suits = [&](const TermPlan& term) {
    return !term.x.is_number() && is_like_out(geometry.operands[term.x.operand]) &&
           !term.is_narrow() && term.weight.is_number() && term.activation.is_identity() &&
           ScaleOrBiasReader::can_read(geometry, term.scale) &&
           ScaleOrBiasReader::can_read(geometry, term.bias);
  };
  return plan.fold == Fold::kSum && plan.post_scale == 1 && plan.terms[0].coeff == 1 &&
         plan.activation.kind != ActivationKind::kPower &&
         std::any_of(plan.terms.begin(), plan.terms.end(), std::mem_fn(&TermPlan::is_affine)) &&
         is_like_out(plan.out()) && std::all_of(plan.terms.begin(), plan.terms.end(), suits);
}

}  // namespace

bool run_by_rows(const ElementwisePlan& given) {
  const Geometry& geometry = given.geometry;
  if (geometry.rank == 1 || geometry.sizes[0] < kChunk<float> ||
      geometry.sizes[0] > tuning::kLongestKernelRow || geometry.numel() <= tuning::kTile ||
      given.terms.size() > tuning::kTermsPerPass || !is_tuned(given.out().dtype)) {
    return false;
  }
  ElementwisePlan plan = given;
  plan.absorb_broadcast_term();
  if (!suits_rows(plan)) return false;
  const DType dtype = plan.out().dtype;
  dtype == DType::kFloat32   ? run_rows<float>(plan)
  : dtype == DType::kFloat16 ? run_rows<c10::Half>(plan)
                             : run_rows<c10::BFloat16>(plan);
  return true;
}
#else
bool run_by_rows(const ElementwisePlan&) { return false; }  // ATen has no vector conversions
#endif

}  // namespace ne::cpu::CPU_CAPABILITY
