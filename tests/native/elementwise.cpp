// The fake kernels follow their arguments as the real ones do, and note what each thread would
// read.
#include <set>

#include "cuda/common/direct.h"
#include "cuda/elementwise/affine_args.h"
#include "cuda/elementwise/direct_args.h"
#include "cuda/elementwise/generic_args.h"
#include "harness.h"

namespace {

// For each address of the output, those of the operands that go into it.
std::map<uintptr_t, std::vector<uintptr_t>> reads_of;
bool only_counts = false;
int64_t counted_elements = 0;

template <class F>
void check_access(const SourceArgs<F>& source, const std::vector<uintptr_t>& addresses) {
  const int size = size_of(source.dtype);
  if (source.access == Access::kStream || source.access == Access::kVector) {
    CHECK(addresses[0] % std::min(size * F::kWidth, 16) == 0);
    for (size_t k = 0; k < addresses.size(); ++k) CHECK(addresses[k] == addresses[0] + k * size);
  }
  const size_t distinct = std::set(addresses.begin(), addresses.end()).size();
  CHECK(source.access != Access::kSplat || distinct == 1);
  CHECK(source.access != Access::kStep || distinct <= 2);
}

template <class F, class S>
void follow_threads(const GridArgs<F>& grid, const std::vector<SourceArgs<F>>& sources) {
  launched += " " + std::to_string(F::kWidth) + (F::kUnaligned ? " unaligned" : "") + " for " +
              std::to_string(std::min(S::kCapacity, kMaxTermsPerLaunch));
  CHECK(device.blocks * device.threads * F::kWidth >= size_t(grid.slab_size));
  CHECK(int64_t{grid.slab_step} * S::kSlabs >= grid.cut_run);
  if (only_counts) return void(counted_elements += grid.cut_run);
  for (int index = 0; index < grid.slab_size; index += F::kWidth) {
    const int in_run = index - divide(grid.below[1], index) * grid.sample_share;
    for (int slab = 0; slab < S::kSlabs; ++slab) {
      const int live = std::min(grid.cut_run - in_run - slab * grid.slab_step, F::kWidth);
      if (live <= 0) continue;
      CHECK(F::kUnaligned || live == F::kWidth);
      std::vector<uintptr_t> targets;
      for (const SourceArgs<F>& source : sources) {
        std::vector<uintptr_t> addresses;
        for (int k = 0; k < live; ++k) {
          addresses.push_back(address_of(grid, source, index + k) + slab * source.slab_stride);
        }
        check_access(source, addresses);
        if (targets.empty()) targets = addresses;
        for (int k = 0; k < live; ++k) reads_of[targets[k]].push_back(addresses[k]);
      }
    }
  }
}

template <class F, class S>
void inspect_generic(const GenericArgs<F, S::kCapacity>& args) {
  launched = "generic";
  CHECK(args.term_count <= S::kCapacity);
  std::vector<SourceArgs<F>> sources = {args.out};
  for (int t = 0; t < args.term_count; ++t) {
    for (const SourceArgs<F>& source : {args.terms[t].x, args.terms[t].scale, args.terms[t].bias}) {
      CHECK(F::kUnaligned || (source.access != Access::kStep && source.access != Access::kGather));
      if (source.access != Access::kNumber) sources.push_back(source);
    }
  }
  follow_threads<F, S>(args.grid, sources);
}

template <class F, class S>
void inspect_affine(const AffineArgs<F, S::kCapacity>& args) {
  launched = "affine";
  CHECK(args.term_count <= S::kCapacity);
  std::vector<SourceArgs<F>> sources = {args.out};
  for (int t = 0; t < args.term_count; ++t) {
    CHECK(F::kUnaligned || args.terms[t].x.access == Access::kStream);
    sources.push_back(args.terms[t].x);
    for (const char* data : {args.terms[t].scale, args.terms[t].bias}) {
      if (data) sources.emplace_back(args.scale_bias).data = const_cast<char*>(data);
    }
  }
  follow_threads<F, S>(args.grid, sources);
}

DType direct_dtype, direct_scale_dtype;  // for which the last direct kernel was compiled

template <class F>
void inspect_direct(const DirectArgs<F>& args) {
  launched = "direct";
  const int32_t size = args.size;
  GridArgs<F> grid = {size, size, size, 0, F::kRank};
  std::copy_n(args.below, F::kRank - 1, grid.below);
  std::vector<SourceArgs<F>> sources;
  const auto add = [&](const char* data, const uint32_t* jumps, DType dtype, Access access) {
    if (data == nullptr) return;
    sources.push_back({{const_cast<char*>(data)}, dtype, access});
    std::copy_n(jumps, F::kRank, sources.back().jumps);
  };
  for (const DirectOperand<F>& map : {args.out, args.x, args.addend})
    add(map.data, map.jumps, direct_dtype, Access::kStream);
  for (const char* data : {static_cast<const char*>(args.scale.data), args.bias})
    add(data, args.scale.jumps, direct_scale_dtype,
        args.has_splats ? Access::kSplat : Access::kVector);
  follow_threads<F, tuning::Schedule<2, 1, 2, 1>>(grid, sources);
}

ElementwisePlan plan_of(const Maps& maps, const std::vector<TermPlan>& terms) {
  ElementwisePlan plan = {maps.geometry, terms};
  plan.in_double = maps.dtype == DType::kFloat64;
  plan.simplify();
  rewrite_terms(plan);
  return plan;
}

// The kernel for a sum of `norms` batch norms and `plain` maps.
std::string kernel_for_sum(Maps maps, int norms, int plain, int shift = 0) {
  current_case = maps.name();
  std::vector<TermPlan> terms;
  maps.map();
  while (norms--) terms.push_back({maps.map(), maps.per_channel(), maps.per_channel()});
  while (plain--) terms.push_back({maps.map(0, shift)});
  only_counts = true, counted_elements = 0;
  CHECK(launch_elementwise(plan_of(maps, terms), {}) == cudaSuccess);
  CHECK(counted_elements == maps.geometry.numel());
  return launched;
}

// The kernel for a sum of `count` maps and one that is upsampled by two.
std::string kernel_for_upsampling(int64_t samples, int count) {
  Maps maps = {samples, 64, 20, 30, true, DType::kFloat16};
  maps.geometry = {5, {samples * 10, 2, 15, 2, 64}};
  const PerDim large = {60 * 64, 30 * 64, 2 * 64, 64, 1}, small = {15 * 64, 0, 64, 0, 1};
  maps.add(large, maps.dtype, 0);
  std::vector<TermPlan> terms = {{maps.add(small, maps.dtype, 0)}};
  while (count--) terms.push_back({maps.add(large, maps.dtype, 0)});
  only_counts = true, counted_elements = 0;
  CHECK(launch_elementwise(plan_of(maps, terms), {}) == cudaSuccess);
  CHECK(counted_elements == maps.geometry.numel());
  return launched;
}

}  // namespace

template <class F>
Kernel<DirectArgs<F>> DirectVariant<F>::kernel(DType dtype, DType scale_dtype, ActivationKind) {
  direct_dtype = dtype, direct_scale_dtype = scale_dtype;
  return fake_kernel<DirectArgs<F>, inspect_direct<F>>();
}

template <class F, class S>
Kernel<GenericArgs<F, S::kCapacity>> GenericVariant<F, S>::kernel() {
  return fake_kernel<GenericArgs<F, S::kCapacity>, inspect_generic<F, S>>();
}

template <class F, class S>
Kernel<AffineArgs<F, S::kCapacity>> AffineVariant<F, S>::kernel() {
  return fake_kernel<AffineArgs<F, S::kCapacity>, inspect_affine<F, S>>();
}

TEST(each_output_element_is_written_once_from_the_right_operands) {
  std::set<std::string> kernels;
  for (int draw = 0; draw < 2000; ++draw) {
    prefers_direct_kernels = one_in(3);
    Maps maps = draw_maps();
    if (maps.dtype == DType::kFloat32 && one_in(20)) maps.dtype = DType::kInt32;
    maps.any_map();
    std::vector<TermPlan> terms(pick({1, 1, 2, 2, 3}));
    for (TermPlan& term : terms) {
      term.x = one_in(8) ? maps.gate() : maps.any_map();
      if (one_in(2)) term.scale = one_in(3) ? maps.gate() : maps.per_channel();
      if (one_in(3)) term.bias = maps.per_channel();
      if (one_in(6)) term.activation.kind = ActivationKind::kSilu;
    }
    const ElementwisePlan plan = plan_of(maps, terms);
    reads_of.clear();
    CHECK(launch_elementwise(plan, {}) == cudaSuccess);
    kernels.insert(launched);
    CHECK(int64_t(reads_of.size()) == plan.geometry.numel());
    for (int64_t element = 0; element < plan.geometry.numel(); ++element) {
      std::vector<uintptr_t> expected = {address_of(plan.geometry, 0, element)};
      for (const TermPlan& term : plan.terms) {
        for (const Source& source : {term.x, term.scale, term.bias}) {
          if (!source.is_number())
            expected.push_back(address_of(plan.geometry, source.operand, element));
        }
      }
      // The direct kernel has an order of its own.
      const std::vector<uintptr_t>& reads = reads_of[expected[0]];
      CHECK(std::is_permutation(reads.begin(), reads.end(), expected.begin(), expected.end()));
      CHECK(reads == expected || launched.find("direct") == 0);
    }
  }
  CHECK(kernels.size() == 14);  // all variants; the two scalar ones share a name
}

TEST(common_sums_get_the_affine_kernel) {
  const DType half = DType::kFloat16;
  CHECK(kernel_for_sum({128, 64, 112, 112, true, half}, 1, 0) == "affine 8 for 1");
  CHECK(kernel_for_sum({512, 2048, 7, 7, false, half}, 1, 1) == "affine 8 for 2");
  CHECK(kernel_for_sum({64, 85, 28, 28, true, half}, 3, 0) == "affine 8 for 32");
  CHECK(kernel_for_sum({64, 64, 40, 40, true, half}, 0, 2, 1) == "affine 8 unaligned for 2");
  CHECK(kernel_for_sum({64, 256, 56, 56, true, DType::kFloat32}, 1, 1) == "affine 4 for 32");
  CHECK(kernel_for_sum({64, 256, 56, 56, true, DType::kFloat64}, 1, 1) == "generic 1 for 32");
}

TEST(small_sums_get_the_direct_kernel) {
  CHECK(kernel_for_sum({1, 256, 56, 56, true, DType::kFloat16}, 1, 1) == "direct 4 for 2");
  CHECK(kernel_for_sum({1, 10, 1, 1, true, DType::kFloat16}, 1, 0) == "direct 1 for 2");
  CHECK(kernel_for_sum({1, 64, 28, 28, false, DType::kFloat32}, 1, 0) == "direct 4 for 2");
  CHECK(kernel_for_sum({1, 64, 28, 28, true, DType::kFloat16}, 2, 0) == "affine 8 for 2");
}

TEST(a_large_upsampled_map_is_read_in_vectors) {
  CHECK(kernel_for_upsampling(512, 1) == "direct 8 for 2");
  CHECK(kernel_for_upsampling(512, 2) == "affine 8 for 32");
  CHECK(kernel_for_upsampling(1, 2) == "generic 1 for 32");
}

TEST(a_sum_beyond_32_bits_is_cut_into_aligned_pieces) {
  for (const bool channels_last : {false, true}) {
    CHECK(kernel_for_sum({9001, 256, 56, 56, channels_last, DType::kFloat16}, 1, 1) ==
          "affine 8 for 2");
  }
}
