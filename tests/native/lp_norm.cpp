// The fake kernels check that the tiles cover the tensor, and fit the block and the cluster.
#include "cuda/lp_norm/register_tile_args.h"
#include "cuda/lp_norm/shared_tile_args.h"
#include "cuda/lp_norm/unaligned_nchw_args.h"
#include "cuda/tuning.h"
#include "harness.h"

namespace {

RegisterTiling current_tiling;
int current_bytes;

// Whether the parts cover the size, and none of them is empty.
bool covers(int64_t parts, int64_t part, int64_t size) { return ceil_div(size, part) == parts; }

void inspect_register_tile(const RegisterTileArgs& args) {
  const RegisterTiling& tiling = current_tiling;
  launched = args.pass == LpNormPass::kWhole ? "register tile" : "two passes";
  const int lanes = 1 << args.lanes_log2, slots = 1 << args.slots_log2;
  const int along = args.rows ? tiling.width : 1,
            tile_sums = slots * tiling.groups * tiling.width / along;
  CHECK(size_t(lanes * slots) == device.threads &&
        lanes * slots <= tuning::kRegisterTileMaxThreads);
  CHECK(int64_t{args.splits} * lanes * args.items * along >= args.summed.count);
  CHECK(covers(device.blocks / args.splits, tile_sums, args.kept.count));
  CHECK(args.items * tiling.groups <=
        tuning::register_tile_items(tiling.width * current_bytes,
                                    tiling.path == LpNormPath::kStrided));
  CHECK((args.rows ? args.summed.count : args.kept.count) % tiling.width == 0);
  CHECK(reinterpret_cast<uintptr_t>(args.x) % (tiling.width * current_bytes) == 0);
  if (!args.spans_warps) return;
  CHECK(slots <= kWarp);
  const size_t rows = 1 + device.threads / kWarp + device.blocks_in_cluster;
  CHECK(device.shared_bytes >= rows * tile_sums * std::max(current_bytes, 4));
}

void inspect_shared_tile(const SharedTileArgs& args) {
  launched = "shared tile";
  const DenseLpNorm& norm = args.norm;
  CHECK(device.blocks_in_cluster == args.splits &&
        size_t(args.lanes * args.slots) <= device.threads);
  CHECK(covers(args.splits, args.tile_channels, norm.channels));
  CHECK(covers(args.windows, args.window, norm.pixels));
  CHECK(covers(device.blocks / args.splits / args.windows, args.tile_samples, norm.samples));
  CHECK(args.pitch >= args.window && (norm.pixels - args.pitch) * current_bytes % 16 == 0);
  CHECK(4 * args.weights_at >=
        args.tile_samples * args.tile_channels * args.pitch * current_bytes + 16);
  const size_t received = args.splits > 1 ? args.splits * args.tile_samples * args.window : 0;
  CHECK(device.shared_bytes >= 4 * (args.received_at + received));
}

void inspect_unaligned_nchw(const UnalignedNchwArgs& args) {
  launched = args.rows_join ? "joined rows" : "windows";
  const DenseLpNorm& norm = args.norm;
  const int width = 16 / current_bytes;
  CHECK(device.blocks_in_cluster == args.splits && device.threads <= tuning::kNchwMaxThreads);
  CHECK(covers(args.splits, args.rows * args.items, norm.channels));
  CHECK(covers(args.windows, args.window, norm.pixels));
  CHECK(int64_t(device.blocks) == norm.samples * args.windows * args.splits);
  CHECK(int64_t{args.rows} * norm.pixels % width == 0);  // a thread's channels are aligned alike
  CHECK(device.threads * width >= size_t(args.rows * args.pitch));
  CHECK(size_t(4 * args.sums_at) >= device.threads * args.items * 16);
  const size_t received = args.splits > 1 ? args.splits * args.window : 0;
  CHECK(device.shared_bytes >= 4 * (args.received_at + received));
}

// Launches a norm over the channels, or over whole samples, as backends/cuda_forward.cpp does.
std::string kernel_for_lp_norm(Maps maps, int cluster_blocks, bool whole = false, int shift = 0,
                               double p = 2) {
  current_case = maps.name() + " in clusters of " + std::to_string(cluster_blocks);
  device = {90, cluster_blocks};
  maps.map(0, shift), maps.map();
  LpNormPlan plan = {maps.geometry, maps.geometry};
  for (int d = 0; d < 4; ++d) (d == 1 || (whole && d > 1) ? plan.kept : plan.summed).sizes[d] = 1;
  plan.kept.simplify(), plan.summed.simplify();
  plan.p = p;
  const RegisterTiling& tiling = current_tiling = tile_in_registers(plan, cluster_blocks);
  current_bytes = size_of(maps.dtype);
  std::optional<cudaError_t> status = launch_if_dense(plan, tiling, cluster_blocks, {});
  const LpNormPass pass = tiling.one_pass ? LpNormPass::kWhole : LpNormPass::kPartialSums;
  if (!status) status = launch_register_tile(plan, tiling, pass, nullptr, {});
  CHECK(status == cudaSuccess);
  return launched;
}

}  // namespace

Kernel<RegisterTileArgs> ne::cuda::register_tile_kernel_for(DType, const RegisterTiling&) {
  return fake_kernel<RegisterTileArgs, inspect_register_tile>();
}

Kernel<SharedTileArgs> ne::cuda::shared_tile_kernel_for(DType) {
  return fake_kernel<SharedTileArgs, inspect_shared_tile>();
}

Kernel<UnalignedNchwArgs> ne::cuda::unaligned_nchw_kernel_for(DType) {
  return fake_kernel<UnalignedNchwArgs, inspect_unaligned_nchw>();
}

TEST(norm_tiles_cover_the_tensor_and_fit_any_device) {
  std::map<std::string, int> kernels;
  for (int draw = 0; draw < 100000; ++draw) {
    Maps maps = draw_maps();
    const int64_t channels = 1 + generator() % pick({8, 100, 3000, 70000}),
                  side = 1 + generator() % pick({8, 170});
    ++kernels[kernel_for_lp_norm({maps.n, channels, side, side, maps.channels_last, maps.dtype},
                                 pick({1, 2, 3, 4, 8}), one_in(5), one_in(10), one_in(10) ? 3 : 2)];
  }
  CHECK(kernels.size() == 5);
}

TEST(each_lp_norm_kernel_gets_its_shapes) {
  const DType half = DType::kFloat16;
  CHECK(kernel_for_lp_norm({64, 512, 38, 38, false, half}, 8) == "register tile");
  CHECK(device.blocks_in_cluster == 8);
  CHECK(kernel_for_lp_norm({64, 2048, 7, 7, false, half}, 8) == "joined rows");
  CHECK(kernel_for_lp_norm({64, 256, 75, 75, false, half}, 8) == "windows");
  CHECK(kernel_for_lp_norm({64, 255, 38, 38, true, half}, 8) == "shared tile");
  CHECK(kernel_for_lp_norm({64, 256, 19, 19, false, DType::kFloat32}, 8, true) == "register tile");
  CHECK(kernel_for_lp_norm({64, 256, 19, 19, false, DType::kFloat32}, 2, true) == "two passes");
}

TEST(the_cluster_size_is_the_devices) {
  int blocks = 0;
  for (const auto& [ptx_version, offered, expected] :
       {std::array{90, 8, 8}, {90, 2, 2}, {90, 0, 1}, {80, 8, 1}}) {
    device = {ptx_version, offered};
    int architecture = 0;
    CHECK(query_kernels(architecture, blocks) == cudaSuccess);
    CHECK(architecture == ptx_version && blocks == expected);
  }
}
