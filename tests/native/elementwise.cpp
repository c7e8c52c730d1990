// The fake kernels follow their arguments as the real ones do, and note what each thread would
// read.
#include <set>

#include "cuda/elementwise/affine_args.h"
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
  CHECK(launch_elementwise(plan_of(maps, terms), nullptr) == cudaSuccess);
  CHECK(counted_elements == maps.geometry.numel());
  return launched;
}

}  // namespace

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
  for (int draw = 0; draw < 1500; ++draw) {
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
    CHECK(launch_elementwise(plan, nullptr) == cudaSuccess);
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
      CHECK(reads_of[expected[0]] == expected);
    }
  }
  CHECK(kernels.size() == 12);  // all variants; the two scalar ones share a name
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

TEST(a_sum_beyond_32_bits_is_cut_into_aligned_pieces) {
  for (const bool channels_last : {false, true}) {
    CHECK(kernel_for_sum({9001, 256, 56, 56, channels_last, DType::kFloat16}, 1, 1) ==
          "affine 8 for 2");
  }
}
