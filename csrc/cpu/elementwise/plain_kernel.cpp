// The plain kernel takes a copy, or a cheap fold of up to three float32 inputs along long rows.
// Only memory limits their speed, and AMD's prefetchers serve a bare loop best, so it uses neither
// groups nor software prefetches.
#include "cpu/common/map.h"
#include "cpu/common/parallel.h"
#include "cpu/common/tiles.h"
#include "cpu/elementwise/elementwise.h"

namespace ne::cpu::CPU_CAPABILITY {
namespace {

constexpr int kMostPlainTerms = 3;

// Along a row, each term must be a run of the result's type, or one value of that type.
bool has_plain_rows(const ElementwisePlan& plan) {
  const Geometry& geometry = plan.geometry;
  const auto suits = [&](const TermPlan& term) {
    if (term.x.is_number() || term.is_affine() || term.is_weighted()) return false;
    const Operand& x = geometry.operands[term.x.operand];
    return term.activation.is_identity() && x.dtype == plan.out().dtype &&
           (x.strides[0] == 0 || x.strides[0] == 1) &&
           !(term.is_narrow() && geometry.channel_dim == 0);
  };
  return (geometry.rank == 1 || geometry.sizes[0] > tuning::kTile) && plan.post_scale == 1 &&
         plan.out().strides[0] == 1 && std::all_of(plan.terms.begin(), plan.terms.end(), suits);
}

void copy_input(const ElementwisePlan& plan, const Operand& input) {
  const int64_t size = size_of(input.dtype);
  parallel_for(0, plan.geometry.numel(), tuning::kGrain, [&](int64_t first, int64_t end) {
    std::memmove(plan.out().data + first * size, input.data + first * size, (end - first) * size);
  });
}

// One vector at a time, as in ATen's map2, takes 7% longer than a chunk.
template <class Step, class Finish, class... Rest>
NE_LOOP void fold_runs(float* to, int64_t count, Step step, Finish finish, Run<float> lead,
                       Rest... rest) {
  using V = Vec<float>;
  const auto at = [&](int64_t i, int64_t lanes = V::size()) {
    V value = V::loadu(lead.data + (i & lead.index_mask), lanes);
    ((value = step(value, V::loadu(rest.data + (i & rest.index_mask), lanes))), ...);
    return finish(value);
  };
  int64_t i = 0;
  for (; i + kChunk<float> <= count; i += kChunk<float>)
    store_chunk(to + i, at(i), at(i + V::size()));
  for (; i < count; i += V::size()) {
    const int64_t lanes = std::min<int64_t>(count - i, V::size());
    at(i, lanes).store(to + i, lanes);
  }
}

template <class Step, class Finish>
void fold_rows(const ElementwisePlan& plan, Step step, Finish finish) {
  const Geometry& geometry = plan.geometry;
  const int64_t length = geometry.sizes[0];
  // The threads share elements rather than rows, of which there may be only one.
  parallel_for(0, geometry.numel(), tuning::kGrain, [&](int64_t first, int64_t end) {
    Tiles row(geometry, length, /*several_rows=*/false);
    row.seek(first / length);
    for (int64_t column = first % length; first < end; row.next(), column = 0) {
      const auto start_of = [&](int operand) {
        const Operand& walked = geometry.operands[operand];
        return reinterpret_cast<float*>(walked.data + row.byte_offset(operand)) +
               column * walked.strides[0];
      };
      float splats[kMostPlainTerms][Vec<float>::size()];
      Run<float> runs[kMostPlainTerms];
      int terms = 0;
      for (const TermPlan& term : plan.terms) {
        if (term.is_narrow() && row.start(geometry.channel_dim) >= term.width) continue;
        runs[terms] = {start_of(term.x.operand)};
        if (geometry.operands[term.x.operand].strides[0] == 0)
          Vec<float>(*runs[terms].data).store(splats[terms]), runs[terms] = {splats[terms], 0};
        ++terms;
      }
      const int64_t count = std::min(length - column, end - first);
      const auto fold = [&](auto... from) { fold_runs(start_of(0), count, step, finish, from...); };
      // Some term covers each channel.
      terms == 1   ? fold(runs[0])
      : terms == 2 ? fold(runs[0], runs[1])
                   : fold(runs[0], runs[1], runs[2]);
      first += count;
    }
  });
}

}  // namespace

bool run_plainly(const ElementwisePlan& plan) {
  using V = Vec<float>;
  if (plan.terms.size() > kMostPlainTerms || !has_plain_rows(plan)) return false;
  const Operand& lead = plan.geometry.operands[plan.terms[0].x.operand];
  const bool is_bare = plan.activation.is_identity();
  const bool is_float = plan.out().dtype == DType::kFloat32 && !plan.in_double;
  const bool is_sum = is_float && plan.fold == Fold::kSum;
  const auto keep = [](V x) { return x; };
  if (plan.terms.size() == 1 && is_bare && plan.geometry.rank == 1 && lead.strides[0] == 1) {
    copy_input(plan, lead);
  } else if (is_sum && is_bare) {
    fold_rows(plan, std::plus<V>(), keep);
  } else if (is_sum && plan.activation.kind == ActivationKind::kRelu) {
    fold_rows(plan, std::plus<V>(), math::Relu());
  } else if (is_float && is_bare && is_nary(plan.fold)) {
    visit_nary_fold<V>(plan.fold, [&](auto step) { fold_rows(plan, step, keep); });
  } else {
    return false;
  }
  return true;
}

}  // namespace ne::cpu::CPU_CAPABILITY
