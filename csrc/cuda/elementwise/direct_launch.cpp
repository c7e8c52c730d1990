// Decides whether a plan suits the direct kernel, and launches it.
#include <cstring>

#include "cuda/common/direct.h"
#include "cuda/elementwise/direct_args.h"
#include "cuda/elementwise/launch.h"

namespace ne::cuda {
namespace {

// The plan in the direct kernel's form.
struct DirectFormula {
  Source x, scale, bias, addend;
  Activation activation;
  bool adds_last;
};

std::optional<DirectFormula> direct_formula_of(const ElementwisePlan& plan) {
  if (plan.fold != Fold::kSum || plan.terms.size() > 2 || plan.post_scale != 1) return std::nullopt;
  const bool has_addend = plan.terms.size() == 2;
  const bool is_swapped = has_addend && !plan.terms[1].is_plain();
  const TermPlan &term = plan.terms[is_swapped], &other = plan.terms[has_addend && !is_swapped];
  const bool adds_last = !term.activation.is_identity();
  if (term.is_weighted() || term.is_narrow() || (adds_last && !plan.activation.is_identity()) ||
      (has_addend && (!other.is_plain() || other.x.is_number()))) {
    return std::nullopt;
  }
  return DirectFormula{term.x,
                       term.scale,
                       term.bias,
                       has_addend ? other.x : Source{},
                       adds_last ? term.activation : plan.activation,
                       adds_last};
}

// Returns a word that is filled with the number, unless it would have to be rounded to a half type.
std::optional<uint32_t> fill_bits_of(float number, DType dtype) {
  uint32_t bits;
  std::memcpy(&bits, &number, sizeof(bits));
  if (dtype == DType::kFloat32) return bits;
  if (number == 0) return bits | bits >> 16;
  if (number == 1) return dtype == DType::kFloat16 ? 0x3c003c00 : 0x3f803f80;
  return std::nullopt;
}

template <class F>
std::optional<cudaError_t> launch_direct(const ElementwisePlan& plan, const DirectFormula& formula,
                                         Stream stream) {
  const Geometry& geometry = plan.geometry;
  const int outermost = geometry.rank - 1;
  const ArgsPacker<F> packer(geometry, {outermost, geometry.sizes[outermost]}, geometry.sizes);
  const auto packed = [&](const Source& source) {
    SourceArgs<F> args;
    return packer.pack(args, source, 0), args;
  };
  const SourceArgs<F> out = packed({0, /*operand=*/0}), x = packed(formula.x),
                      scale = packed(formula.scale), bias = packed(formula.bias),
                      addend = packed(formula.addend);
  const auto is_absent = [](const SourceArgs<F>& args) { return args.access == Access::kNumber; };
  const auto is_map = [&](const SourceArgs<F>& args) {
    return args.access == Access::kStream && args.dtype == out.dtype;
  };
  const SourceArgs<F>& layout = is_absent(scale) ? bias : scale;
  const DType scale_dtype = is_absent(layout) ? DType::kFloat32 : layout.dtype;
  const auto bits_of = [&](const SourceArgs<F>& args) -> std::optional<uint32_t> {
    if (is_absent(args)) return fill_bits_of(args.number, scale_dtype);
    const bool shares_layout = args.access == layout.access && args.dtype == layout.dtype &&
                               std::equal(args.jumps, args.jumps + F::kRank, layout.jumps);
    return shares_layout ? std::optional(0u) : std::nullopt;
  };
  if (geometry.numel() % F::kWidth != 0 || int(formula.activation.kind) >= F::kActivations ||
      !is_map(out) || !is_map(x) || !(is_absent(addend) || is_map(addend)) ||
      layout.access == Access::kStep || layout.access == Access::kGather ||
      (scale_dtype != out.dtype && scale_dtype != DType::kFloat32) || !bits_of(scale) ||
      !bits_of(bias)) {
    return std::nullopt;
  }

  const auto operand_of = [&](const SourceArgs<F>& args, const SourceArgs<F>& strides) {
    DirectOperand<F> operand = {is_absent(args) ? nullptr : args.data};
    std::copy_n(strides.jumps, F::kRank, operand.jumps);
    return operand;
  };
  GridArgs<F> grid;
  packer.pack(grid);
  DirectArgs<F> args = {static_cast<uint32_t>(grid.slab_size)};
  std::copy_n(grid.below, F::kRank - 1, args.below);
  args.has_splats = layout.access == Access::kSplat, args.adds_last = formula.adds_last;
  args.x = operand_of(x, x), args.addend = operand_of(addend, addend),
  args.out = operand_of(out, out);
  args.scale = operand_of(scale, layout), args.bias = operand_of(bias, layout).data;
  args.scale_bits = *bits_of(scale), args.bias_bits = *bits_of(bias);
  std::copy_n(formula.activation.parameters, 2, args.parameters);
  const uint32_t blocks = ceil_div(args.size, tuning::kDirectThreads * F::kWidth);
  return launch(DirectVariant<F>::kernel(out.dtype, scale_dtype, formula.activation.kind), args,
                LaunchShape{blocks, tuning::kDirectThreads, 0}.early(), stream);
}

}  // namespace

std::optional<cudaError_t> launch_if_direct(const ElementwisePlan& plan, Stream stream) {
  const int64_t rank = plan.geometry.rank, size = plan.geometry.numel();
  const DType dtype = plan.out().dtype;
  const std::optional<DirectFormula> formula = direct_formula_of(plan);
  if (!formula || plan.in_double || !is_tuned(dtype) || rank > kUpsampledRank) return std::nullopt;
  if (rank > kVectorRank) {
    return dtype == DType::kFloat32
               ? launch_direct<DirectFormat<4, kUpsampledRank>>(plan, *formula, stream)
               : launch_direct<DirectFormat<8, kUpsampledRank>>(plan, *formula, stream);
  }
  if (size > tuning::kMostDirectElements || !prefers_direct_kernels) return std::nullopt;
  const auto status = launch_direct<DirectFormat<4, kVectorRank>>(plan, *formula, stream);
  if (status || size > tuning::kMostDirectScalars) return status;
  return launch_direct<DirectFormat<1, kVectorRank>>(plan, *formula, stream);
}

}  // namespace ne::cuda
