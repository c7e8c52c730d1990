// The fake convolution kernels check that their blocks cover the result, within their bounds.
#include "cuda/convolution/dense_shape.h"
#include "harness.h"

namespace {

using namespace tuning::convolution;

int current_variant;

void inspect_dense(const DenseArgs& args) {
  const DenseVariant& v = kDenseVariants[current_variant];
  const int64_t warps = device.threads / kWarp, rows = ceil_div(args.pixels, 16 * v.tall);
  const int64_t slices = ceil_div(args.plan.filters, 8 * v.wide);
  if (v.loader == Loader::kDirect) {
    CHECK(warps == args.splits * args.group && warps <= v.warps_down && args.columns == slices);
    CHECK(int64_t(device.blocks * args.group) >= rows * slices);
  } else if (v.loader == Loader::kStaged) {
    CHECK(warps == v.warps_down * v.warps_across && warps % args.splits == 0);
    CHECK(device.blocks_in_cluster == args.splits && args.columns * v.warps_across >= slices);
    CHECK(int64_t(device.blocks / args.splits / args.columns * v.warps_down) >= rows);
  } else {
    CHECK(warps == v.warps_down && device.blocks % args.columns == 0);
    CHECK(args.columns * args.group >= slices);
  }
  launched = v.loader == Loader::kDirect     ? "direct"
             : v.loader == Loader::kStaged   ? "staged"
             : v.loader == Loader::kResident ? "resident"
                                             : "gathering";
}

void inspect_depthwise(const DepthwiseArgs& args) {
  const ConvolutionPlan& plan = args.plan;
  const DepthwiseVariant v = depthwise_variant(plan.down.size, plan.down.stride, current_variant);
  CHECK(has_depthwise_form(plan.down.size, plan.down.stride, current_variant));
  CHECK(args.vectors * args.strips <= device.threads && int(device.threads) <= v.threads);
  CHECK(args.vectors * v.channels * size_of(plan.dtype) % 16 == 0);
  CHECK(int(args.groups * args.vectors * v.channels) >= plan.channels);
  const int phases = current_variant == kPhases ? 2 : 1;
  CHECK(int(args.strips_across * v.columns * phases) >= plan.across.out_size);
  CHECK(int(args.sample_strips / args.strips_across * args.rows * phases) >= plan.down.out_size);
  if (current_variant == kTapSums) return;
  CHECK(args.parts * args.strips >= args.sample_strips);
  CHECK(device.shared_bytes + 4 * v.threads * v.channels <= kMaxSharedBytes);
  launched = current_variant == kWalking ? "walking" : "one row";
}

// With 0 filters it is depthwise.
ConvolutionPlan convolution(int samples, int channels, int side, int filters, int window,
                            int stride = 1, DType dtype = DType::kFloat16) {
  current_case = "";
  for (const int number : {samples, channels, side, filters, window, stride})
    current_case += std::to_string(number) + " ";
  const int pixel = channels * size_of(dtype), out_size = ceil_div(side, stride);
  ConvolutionPlan plan = {dtype, samples, channels, filters ? filters : channels};
  plan.down = plan.across = {window, stride, 1, window / 2, side, out_size, pixel};
  plan.down.x_stride *= side, plan.sample_stride = side * side * pixel;
  plan.channel_stride = size_of(dtype), plan.is_depthwise = filters == 0;
  return plan;
}

void launch_tiled(const ConvolutionPlan& plan, const ConvolutionTiling& tiling,
                  const ConvolutionDevice& gpu) {
  device = {gpu.architecture, gpu.cluster_blocks};
  plan.is_depthwise ? launch_depthwise(depthwise_args(plan, tiling, gpu), tiling, {})
                    : launch_convolution(plan, tiling, gpu, {});
}

std::string kernel_for_convolution(const ConvolutionPlan& plan,
                                   const ConvolutionDevice& gpu = {90, 132, 8}) {
  const auto tiling = plan.is_depthwise ? choose_depthwise(plan, gpu) : choose_dense(plan, gpu);
  return tiling ? (launch_tiled(plan, *tiling, gpu), launched) : "none";
}

}  // namespace

template <DType kType>
Kernel<DenseArgs> ConvolutionKernels<kType>::dense(int variant) {
  return current_variant = variant, fake_kernel<DenseArgs, inspect_dense>();
}

template <DType kType>
Kernel<DepthwiseArgs> ConvolutionKernels<kType>::depthwise(int, int, int form) {
  return current_variant = form, fake_kernel<DepthwiseArgs, inspect_depthwise>();
}

template <DType kType>
Kernel<SqueezeArgs> ConvolutionKernels<kType>::squeeze() {
  return {};
}

TEST(each_kind_of_layer_gets_its_kernel) {
  CHECK(kernel_for_convolution(convolution(1, 80, 14, 480, 1)) == "direct");
  CHECK(kernel_for_convolution(convolution(1, 256, 14, 256, 3)) == "staged");
  CHECK(kernel_for_convolution(convolution(64, 16, 112, 96, 1)) == "resident");
  CHECK(kernel_for_convolution(convolution(64, 3, 224, 64, 7, 2)) == "gathering");
  CHECK(kernel_for_convolution(convolution(1, 384, 14, 0, 7)) == "one row");
  CHECK(kernel_for_convolution(convolution(64, 384, 14, 0, 7)) == "walking");
  CHECK(kernel_for_convolution(convolution(1, 384, 14, 0, 9)) == "none");
  CHECK(kernel_for_convolution(convolution(1, 256, 14, 256, 3), {75, 40, 1}) == "direct");
  CHECK(kernel_for_convolution(convolution(1, 8, 9, 8, 1, 1, DType::kFloat32), {75, 40, 1}) ==
        "none");
}

TEST(every_tiling_covers_its_convolution) {
  for (int draw = 0; draw < 3000; ++draw) {
    const bool is_depthwise = one_in(3);
    const int channels = is_depthwise || one_in(2) ? 8 + generator() % 160 * 8 : pick({1, 3, 18});
    const ConvolutionPlan plan =
        convolution(pick({1, 3, 64}), channels, 1 + generator() % 60,
                    is_depthwise ? 0 : 8 + generator() % 90 * 8, pick({is_depthwise ? 5 : 1, 3, 7}),
                    pick({1, 2}), pick({DType::kFloat16, DType::kFloat32}));
    const auto gpu = pick<ConvolutionDevice>({{90, 132, 8}, {90, 1, 2}, {80, 108, 1}, {75, 40, 1}});
    for (const auto& tiling : is_depthwise ? depthwise_tilings(plan) : dense_tilings(plan, gpu))
      launch_tiled(plan, tiling, gpu);
    kernel_for_convolution(plan, gpu);
    if (!is_depthwise) continue;
    launch_tiled(plan, *choose_tap_sums(plan, gpu), gpu);
    ConvolutionPlan back = plan;
    back.is_transposed = true;
    for (ConvolutionAxis* axis : {&back.down, &back.across})
      std::swap(axis->x_size, axis->out_size);
    CHECK(kernel_for_convolution(back, gpu) != "none");
  }
}
