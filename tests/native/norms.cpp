// The fake column kernel walks every thread's rows, and notes its elements and partial sums.
#include <set>

#include "cuda/norms/args.h"
#include "cuda/norms/direct_args.h"
#include "cuda/norms/pixel_args.h"
#include "cuda/tuning.h"
#include "harness.h"

namespace {

std::map<uintptr_t, int64_t> cell_at;  // for each address of x that was read
std::set<int64_t> written_parts;

void inspect_columns(const ColumnArgs& args) {
  const ColumnTiling& tiling = args.tiling;
  const ColumnOperand& x = args.inputs[0];
  const int64_t* const sizes = tiling.sizes;
  const bool by_map = tiling.columns == ColumnsAre::kOneVectorOfAMap;
  const int64_t round = tiling.splits * tiling.down, bytes = size_of(x.dtype);
  launched = std::to_string(int(tiling.columns)) + " by " + std::to_string(tiling.width);
  CHECK(size_t(tiling.across * tiling.down) <= device.threads && args.steps_ahead >= 1);
  CHECK(int64_t(device.blocks) == tiling.tiles * tiling.splits && x.round == round * x.row);
  CHECK(tiling.tiles == ceil_div(sizes[0] * sizes[1] * sizes[2], tiling.across * tiling.width));
  CHECK(device.shared_bytes >= device.threads * tiling.width * sizeof(SumPair));
  uintptr_t vector = 0;
  for (int64_t column = 0; column < sizes[0] * sizes[1] * sizes[2]; ++column) {
    const int64_t at[] = {column % sizes[0], column / sizes[0] % sizes[1],
                          column / sizes[0] / sizes[1]};
    const auto offset = [&](const auto* strides) {
      return at[0] * strides[0] + at[1] * strides[1] + at[2] * strides[2];
    };
    const uintptr_t top = reinterpret_cast<uintptr_t>(x.data) + offset(x.strides);
    if (column % tiling.width == 0) vector = top;
    CHECK(top == vector + column % tiling.width * bytes);
    const int64_t cell = offset(args.cell_strides);
    for (int first = 0; first < round; ++first) {
      for (int turn = 0; turn < args.whole_rounds + (first < args.rows_in_last_round); ++turn) {
        CHECK(cell_at.emplace(top + first * x.row + turn * x.round, cell).second);
        CHECK((vector + first * x.row + turn * x.round) % (tiling.width * bytes) == 0);
      }
    }
    const int parts =
        by_map ? (at[0] == 0) * tiling.splits * ceil_div(tiling.down, kWarp) : tiling.splits;
    for (int part = 0; part < parts; ++part) {
      CHECK(offset(args.part_strides) + part < tiling.parts);
      CHECK(written_parts.insert(cell * tiling.parts + offset(args.part_strides) + part).second);
    }
  }
}

void inspect_pixels(const PixelArgs& args) {
  const PixelTiling& tiling = args.tiling;
  CHECK(device.blocks == tiling.tiles * tiling.splits && tiling.across <= kWarp);
  CHECK(tiling.across * tiling.down <= device.threads);
  CHECK(tiling.tiles == ceil_div(tiling.vectors, tiling.across));
  // A thread's sums are in float32, so they may not grow long.
  CHECK(ceil_div(tiling.rows, tiling.splits * tiling.down) <= 2 * tuning::kMostPixelRows);
}

void inspect_groups(const GroupArgs& args) {
  CHECK(int64_t(device.blocks) == args.plan.groups());
  CHECK(int64_t(written_parts.size()) == args.plan.cells() * args.parts);
}

void inspect_rows(const RowArgs& args) {
  const RowTiling& tiling = args.tiling;
  const int64_t held = tiling.lanes * tuning::row_items(tiling.width) * tiling.width;
  launched = std::to_string(tiling.width) + (tiling.is_chunked ? " in chunks" : "");
  CHECK(tiling.chunks == ceil_div(args.plan.length, held) &&
        (tiling.is_chunked || tiling.chunks == 1));
  CHECK(device.threads == size_t(tiling.lanes * tiling.teams) &&
        device.threads <= tuning::kRowMaxThreads);
  CHECK(tiling.lanes > kWarp ? tiling.teams == 1 : kWarp % tiling.lanes == 0);
  CHECK((tiling.blocks - 1) * tiling.teams <
        args.plan.rows);  // Every block writes its partial sums.
}

void inspect_direct_rows(const DirectRowArgs& args) {
  launched = "direct";
  CHECK(device.threads == args.block_rows * args.row_threads && args.row_threads % kWarp == 0);
  CHECK(device.threads <= tuning::kDirectNormThreads && args.row_threads >= args.vectors);
  CHECK(device.blocks * args.block_rows >= args.rows);
}

void inspect_direct_groups(const DirectGroupArgs& args) {
  launched = "direct";
  const size_t threads = device.threads * args.cluster_blocks;
  CHECK(device.threads <= tuning::kDirectNormThreads && threads >= args.across * args.down);
  CHECK(threads <= tuning::kMostDirectGroupWarps * kWarp);
  CHECK(args.down * tuning::kDirectGroupItems >= args.pixels);
}

std::string kernel_for_rows(int64_t rows, int64_t length, DType dtype, bool is_backward) {
  current_case = std::to_string(rows) + " rows of " + std::to_string(length);
  RowNormPlan plan = {rows, length, true, dtype == DType::kFloat64};
  plan.x = plan.out = {reinterpret_cast<char*>(1 << 20), dtype, length, 1};
  if (is_backward) plan.grad = plan.x;
  CHECK(launch_row_norm(plan, tile_by_rows(plan, 132), nullptr, {}) == cudaSuccess);
  return launched;
}

}  // namespace

Kernel<ColumnArgs> ne::cuda::forward_column_kernel(ChannelPass, int, bool) {
  return fake_kernel<ColumnArgs, inspect_columns>();
}

Kernel<ColumnArgs> ne::cuda::backward_column_kernel(ChannelPass, int, bool) {
  return fake_kernel<ColumnArgs, inspect_columns>();
}

Kernel<PixelArgs> ne::cuda::pixel_kernel_for(DType, ChannelPass, bool) {
  return fake_kernel<PixelArgs, inspect_pixels>();
}

Kernel<GroupArgs> ne::cuda::group_kernel_for(ChannelPass, bool) {
  return fake_kernel<GroupArgs, inspect_groups>();
}

Kernel<RowArgs> ne::cuda::row_kernel_for(const RowNormPlan&, const RowTiling&) {
  return fake_kernel<RowArgs, inspect_rows>();
}

Kernel<DirectRowArgs> ne::cuda::direct_row_kernel_for(DType, DType) {
  return fake_kernel<DirectRowArgs, inspect_direct_rows>();
}

Kernel<DirectGroupArgs> ne::cuda::direct_group_kernel_for(DType, DType, int) {
  return fake_kernel<DirectGroupArgs, inspect_direct_groups>();
}

TEST(a_direct_norm_fits_its_blocks) {
  int taken[2] = {};
  for (int draw = 0; draw < 20000; ++draw) {
    device.cluster_blocks = pick({1, 8});
    const DType dtype = draw_maps().dtype;
    const int64_t size = pick({1, 2, 8}) * (1 + generator() % pick({10, 400})),
                  count = 1 + generator() % pick({50, 5000});
    current_case = std::to_string(count) + " of " + std::to_string(size);
    char* const data = reinterpret_cast<char*>(1 << 20);
    RowNormPlan rows = {count, size, true, dtype == DType::kFloat64};
    rows.x = rows.out = {data, dtype, size, 1};
    ChannelNormPlan groups = {2, 4 * size, count, size, false, false, true, rows.in_double};
    groups.x = groups.out = {data, dtype, 4 * size * count, 1, 4 * size};
    taken[0] += launch_if_direct(rows, {}).has_value();
    taken[1] += launch_if_direct(groups, device.cluster_blocks, {}).has_value();
  }
  CHECK(taken[0] > 2000 && taken[1] > 2000);
}

TEST(the_columns_reach_each_element_once_and_fill_each_partial_sum) {
  std::set<std::string> kernels;
  for (int draw = 0; draw < 600; ++draw) {
    Maps maps = draw_maps();
    if (one_in(20)) maps = {pick({1, 9}), 3, 40, 48, maps.channels_last, maps.dtype};
    current_case = maps.name();
    const Operand x = (maps.any_map(), maps.geometry.operands[0]);
    ChannelNormPlan plan = {maps.n,    maps.c, maps.h * maps.w,    1,
                            one_in(2), false,  maps.channels_last, x.dtype == DType::kFloat64};
    plan.x = {x.data, x.dtype, x.strides[0], x.strides[1], x.strides[3]};
    const ChannelPass pass = pick({ChannelPass::kStatistics, ChannelPass::kGradientSums});
    cell_at.clear(), written_parts.clear();
    SumPair partials;
    CHECK(launch_channel_pass(plan, pass, tile_by_columns(plan, pass, pick({1, 132})), &partials,
                              {}) == cudaSuccess);
    kernels.insert(launched);
    CHECK(int64_t(cell_at.size()) == maps.geometry.numel());
    for (int64_t element = 0; element < maps.geometry.numel(); ++element) {
      const int64_t sample = plan.across_samples ? 0 : element % maps.n,
                    channel = element / maps.n % maps.c;
      CHECK(cell_at.at(address_of(maps.geometry, 0, element)) == sample * maps.c + channel);
    }
  }
  CHECK(kernels.size() == 9);
}

TEST(the_tiles_of_pixels_cover_the_channels) {
  for (int draw = 0; draw < 20000; ++draw) {
    const int64_t channels = 4 * (1 + generator() % pick({40, 2000})),
                  pixels = 2 + generator() % pick({100, 3000000});
    current_case = std::to_string(pixels) + " of " + std::to_string(channels);
    ChannelNormPlan plan = {1, channels, pixels, 1, true, false, true};
    plan.x = {reinterpret_cast<char*>(1 << 20), DType::kFloat16, 0, 1, channels};
    const ChannelPass pass = pick({ChannelPass::kNormalize, ChannelPass::kInputGradient});
    const std::optional<PixelTiling> tiling = tile_by_pixels(plan, pass, pick({1, 132}));
    CHECK(tiling.has_value() == (channels % 8 == 0));
    if (tiling) CHECK(launch_channel_pass(plan, pass, *tiling, nullptr, {}) == cudaSuccess);
  }
}

TEST(the_threads_of_a_row_cover_it) {
  for (int draw = 0; draw < 20000; ++draw) {
    const int64_t rows = 1 + generator() % pick({10, 100000}),
                  length = 1 + generator() % pick({40, 3000, 100000});
    kernel_for_rows(rows, length * pick({1, 8}), draw_maps().dtype, draw % 2);
  }
  CHECK(kernel_for_rows(50432, 768, DType::kBFloat16, true) == "8");
  CHECK(kernel_for_rows(50432, 768, DType::kFloat32, false) == "4");
  CHECK(kernel_for_rows(8, 802816, DType::kBFloat16, false) == "4 in chunks");
  CHECK(kernel_for_rows(int64_t{1} << 31, 8, DType::kBFloat16, false) == "4 in chunks");
}
