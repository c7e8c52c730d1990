// Packs a plan into the arguments of an elementwise kernel, and launches it.
#pragma once

#include <algorithm>
#include <cmath>
#include <optional>

#include "cuda/common/args_packer.h"
#include "cuda/elementwise/affine_args.h"
#include "cuda/elementwise/generic_args.h"
#include "cuda/tuning.h"

namespace ne::cuda {

template <class F, class Args>
cudaError_t launch_over_slab(Kernel<Args> kernel, const Args& args, uint32_t cells, Stream stream) {
  constexpr uint32_t kThreads = tuning::kElementwiseThreads;
  const uint32_t blocks = ceil_div(args.grid.slab_size, kThreads * F::kWidth);
  return launch(kernel, args, LaunchShape{blocks, kThreads, cells * kCellBytes * kThreads}.early(),
                stream);
}

// Launches nothing, and returns nothing, unless the direct kernel is the fastest for the plan.
std::optional<cudaError_t> launch_if_direct(const ElementwisePlan& plan, Stream stream);

template <class F, class S>
cudaError_t launch_generic(const ElementwisePlan& plan, Stream stream) {
  const ArgsPacker<F> packer = ArgsPacker<F>::for_slabs(plan.geometry, S::kSlabs);
  GenericArgs<F, S::kCapacity> args;
  packer.pack_header(args, plan);
  for (int t = 0; t < args.term_count; ++t) packer.pack(args.terms[t], plan.terms[t], plan.fold);
  return launch_over_slab<F>(GenericVariant<F, S>::kernel(), args, kGenericCells<F, S>, stream);
}

// Stores the address of a scale or a bias in `data`. Returns false unless it is the neutral number,
// or has the same type and strides as `others`, which the first such tensor sets.
template <class F>
bool pack_scale_or_bias(const char*& data, SourceArgs<F>& others, SourceArgs<F> source,
                        float neutral) {
  if (source.access == Access::kNumber) return data = nullptr, source.number == neutral;
  if (source.access == Access::kStream) source.access = Access::kVector;
  if (others.access == Access::kNumber) others = source;
  data = source.data;
  return source.access == others.access && source.dtype == others.dtype &&
         source.slab_stride == others.slab_stride &&
         std::equal(source.jumps, source.jumps + F::kRank, others.jumps);
}

// Launches nothing, and returns nothing, unless the plan suits the affine kernel.
template <class F, class S>
std::optional<cudaError_t> launch_affine(const ElementwisePlan& plan, Stream stream) {
  const ArgsPacker<F> packer = ArgsPacker<F>::for_slabs(plan.geometry, S::kSlabs);
  AffineArgs<F, S::kCapacity> args = {};
  packer.pack_header(args, plan);
  for (size_t t = 0; t < plan.terms.size(); ++t) {
    TermArgs<F> term;
    packer.pack(term, plan.terms[t], Fold::kSum);
    AffineTermArgs<F>& affine =
        args.terms[t] = {term.x, nullptr, nullptr, term.channels, term.fill_bits, term.coeff};
    const bool is_readable =
        term.x.access == Access::kStream || (F::kUnaligned && term.x.access == Access::kGather);
    if (!term.is_only_added || !is_readable || term.x.dtype != args.out.dtype ||
        !pack_scale_or_bias(affine.scale, args.scale_bias, term.scale, 1) ||
        !pack_scale_or_bias(affine.bias, args.scale_bias, term.bias, 0)) {
      return std::nullopt;
    }
  }
  const SourceArgs<F>& scale_bias = args.scale_bias;
  if (scale_bias.access != Access::kNumber &&
      (plan.fold != Fold::kSum ||
       (scale_bias.dtype != DType::kFloat32 && scale_bias.dtype != args.out.dtype) ||
       (scale_bias.access != Access::kSplat && scale_bias.slab_stride != 0))) {
    return std::nullopt;
  }
  // Scales and biases are loaded in whole vectors, which would overrun a partial last vector. That
  // can occur in a slice of a tensor that is too large for 32-bit offsets.
  if (scale_bias.access == Access::kVector && plan.geometry.numel() % F::kWidth != 0)
    return std::nullopt;
  args.identity = plan.fold == Fold::kSum    ? -0.0f
                  : plan.fold == Fold::kProd ? 1
                  : plan.fold == Fold::kMax  ? -INFINITY
                                             : INFINITY;
  return launch_over_slab<F>(AffineVariant<F, S>::kernel(), args, kAffineCells<F, S>, stream);
}

}  // namespace ne::cuda
