// Lays a batch or group norm out as a matrix of columns, and launches its passes.
#include <algorithm>
#include <numeric>

#include "cuda/norms/args.h"
#include "cuda/tuning.h"

namespace ne::cuda {
namespace {

// The three dimensions of the columns, and the rows, are:
//
//   kChannels         channel, pixel of a row, sample    rows: the pixels, a few at a time
//   kOneVectorOfAMap  element, channel, sample           rows: a map's vectors
//   kWholeSample      pixel, channel                     rows: the samples
ColumnOperand as_columns(const MapOperand& map, const ColumnTiling& tiling, int64_t unit) {
  const int64_t sample = map.sample * unit, channel = map.channel * unit, pixel = map.pixel * unit;
  if (tiling.columns == ColumnsAre::kChannels)
    return {map.data, map.dtype, {channel, pixel, sample}, pixel * tiling.sizes[1]};
  const bool is_map = tiling.columns == ColumnsAre::kOneVectorOfAMap;
  return {map.data, map.dtype, {pixel, channel, sample}, is_map ? pixel * tiling.width : sample};
}

// Returns no rows if the pixels do not divide into such vectors.
ColumnTiling matrix_of(const ChannelNormPlan& plan, int width) {
  if (plan.channels_innermost) {
    const int64_t pixels = width / std::gcd<int64_t>(plan.channels, width);
    return {ColumnsAre::kChannels,
            width,
            {plan.channels, pixels, plan.samples},
            plan.pixels % pixels == 0 ? plan.pixels / pixels : 0};
  }
  const bool is_whole = plan.pixels % width == 0;
  const int64_t most_pixels =
      is_whole ? tuning::kFewestPixelsByMap : tuning::kMostPixelsPerSample * plan.samples;
  if (plan.across_samples && plan.samples >= tuning::kFewestSampleRows &&
      plan.pixels < most_pixels) {
    return {ColumnsAre::kWholeSample, width, {plan.pixels, plan.channels, 1}, plan.samples};
  }
  return {ColumnsAre::kOneVectorOfAMap,
          width,
          {width, plan.channels, plan.samples},
          is_whole ? plan.pixels / width : 0};
}

bool has_aligned_vectors(const MapOperand& map, const ColumnTiling& tiling) {
  const int width = tiling.width, bytes = width * size_of(map.dtype);
  const ColumnOperand operand = as_columns(map, tiling, 1);
  const auto keeps_alignment = [&](int64_t size, int64_t step) {
    return size == 1 || step % width == 0;
  };
  const int64_t *const sizes = tiling.sizes, *const strides = operand.strides;
  // A vector may run on into the second dimension if the operand does.
  const bool is_run = sizes[1] == 1 || strides[1] == sizes[0];
  return bytes <= 16 && reinterpret_cast<uintptr_t>(map.data) % bytes == 0 &&
         (strides[0] == 1 || sizes[0] == 1) &&
         (is_run ? sizes[0] * sizes[1] % width == 0
                 : sizes[0] % width == 0 && strides[1] % width == 0) &&
         keeps_alignment(sizes[2], strides[2]) && keeps_alignment(tiling.rows, operand.row);
}

ColumnTiling widest_matrix(const ChannelNormPlan& plan) {
  const auto maps = ChannelNormPlan::maps_of(plan);
  for (const int width : {8, 4}) {
    const ColumnTiling tiling = matrix_of(plan, width);
    const auto suits = [&](const MapOperand* map) {
      return map->data == nullptr || has_aligned_vectors(*map, tiling);
    };
    if (!plan.in_double && tiling.rows > 0 && std::all_of(maps.begin(), maps.end(), suits))
      return tiling;
  }
  return matrix_of(plan, 1);
}

// Neighbouring threads must read neighbouring memory: down a map, or else across a row.
void shape_block(ColumnTiling& tiling) {
  constexpr int kThreads = tuning::kColumnThreads;
  if (tiling.columns == ColumnsAre::kOneVectorOfAMap) {
    tiling.down = 1;
    while (tiling.down < kThreads && 2 * tiling.down <= tiling.rows &&
           (tiling.down < tuning::kFewestMapThreads ||
            2 * tiling.down * tuning::kFewestMapRows <= tiling.rows))
      tiling.down *= 2;
    tiling.across = kThreads / tiling.down;
    return;
  }
  const int64_t vectors = tiling.sizes[0] * tiling.sizes[1] / tiling.width;
  const int widest = tiling.width == 1 ? 2 * kWarp : tuning::kColumnVectors;
  const int across = ceil_div(vectors, ceil_div(vectors, widest));
  tiling.down = std::clamp<int64_t>(tiling.rows / tuning::kFewestRows, 1, kThreads / across);
  tiling.across = tiling.down == kThreads / across ? across : kThreads / tiling.down;
}

// A wave is the blocks that the GPU holds at once. A last wave that is far from full would leave
// the memory underused for as long as a block runs.
int splits_for(const ColumnTiling& tiling, int64_t wave) {
  const int64_t steps = ceil_div(tiling.rows, tiling.down);
  const int64_t most = std::max<int64_t>(steps / tuning::kFewestRows, 1);
  for (int64_t waves = ceil_div(tiling.tiles * ceil_div(steps, tuning::kMostRows), wave);;
       ++waves) {
    const int64_t splits = waves * wave / tiling.tiles;
    if (splits >= most || 100 * splits * tiling.tiles >= tuning::kWavePercent * waves * wave)
      return std::min(splits, most);
  }
}

// A block leaves one partial sum for each column. Down a map, each warp leaves one for them all.
int64_t parts_of_column(const ColumnTiling& tiling) {
  const bool by_warp = tiling.columns == ColumnsAre::kOneVectorOfAMap;
  return tiling.splits * (by_warp ? ceil_div(tiling.down, kWarp) : 1);
}

// Fills in the strides of the cells and of the parts, and returns the number of parts.
int64_t number_parts(const ChannelNormPlan& plan, const ColumnTiling& tiling, ColumnArgs& args) {
  const int channel_dim = tiling.columns == ColumnsAre::kChannels ? 0 : 1;
  int64_t parts = parts_of_column(tiling);
  for (int d = 0; d < 3; ++d) {
    if (d == channel_dim || (d == 2 && !plan.across_samples)) {
      args.cell_strides[d] = d == channel_dim ? 1 : plan.channels;
    } else if (d > 0 || tiling.columns != ColumnsAre::kOneVectorOfAMap) {
      args.part_strides[d] = parts;
      parts *= tiling.sizes[d];
    }
  }
  return parts;
}

void pack_operands(const ChannelNormPlan& plan, ChannelPass pass, ColumnArgs& args) {
  const ColumnTiling& tiling = args.tiling;
  const int64_t round = tiling.splits * tiling.down;
  args.whole_rounds = tiling.rows / round, args.rows_in_last_round = tiling.rows % round;
  const auto pack = [&](const MapOperand& map) {
    ColumnOperand operand = as_columns(map, tiling, size_of(map.dtype));
    operand.round = operand.row * (is_summing(pass) ? round : -round);
    return operand;
  };
  const auto add_input = [&](ColumnInput input, const MapOperand& map) {
    if (map.data == nullptr) return;
    args.inputs[input] = pack(map), args.inputs[input].place = args.input_count++;
  };
  add_input(kColumnX, plan.x);
  if (pass == ChannelPass::kNormalize) add_input(kColumnResidual, plan.residual);
  if (is_backward(pass)) {
    const bool is_relu = plan.sum_activation.kind == ActivationKind::kRelu;
    add_input(kColumnResidual, is_relu ? plan.out : plan.residual);
    add_input(kColumnGrad, plan.grad), add_input(kColumnSecondGrad, plan.second_grad);
  }
  if (pass == ChannelPass::kInputGradient) add_input(kColumnDirectDx, plan.direct_dx);
  args.result = pack(is_backward(pass) ? plan.dx : plan.out), args.dresidual = pack(plan.dresidual);
}

cudaError_t launch_columns(const ChannelNormPlan& plan, ChannelPass pass,
                           const ColumnTiling& tiling, SumPair* partials, bool starts_early,
                           Stream stream) {
  ColumnArgs args = {tiling};
  number_parts(plan, tiling, args);
  pack_operands(plan, pass, args);
  args.double_activations[0] = plan.activation, args.double_activations[1] = plan.sum_activation;
  for (int i = 0; i < 2; ++i) args.activations[i] = narrowed<float>(args.double_activations[i]);
  args.has_slopes = !plan.uses_running;
  args.affines = plan.affines, args.slopes = plan.slopes, args.partials = partials;

  constexpr int kThreadBytes = tuning::kColumnThreads * kCellBytes;
  const int step_cells =
      args.input_count *
      (pass == ChannelPass::kStatistics ? tuning::moments_rows : tuning::column_rows)(tiling.width);
  // Four inputs need more than the usual shared memory to run two steps ahead. Wider steps, which
  // have narrower vectors, may not fit at all otherwise.
  const int64_t step_bytes = tiling.width > 1 ? step_cells * kThreadBytes : 1;
  const int64_t room = args.input_count > 3 ? kMaxRequestedSharedBytes : kMaxSharedBytes;
  args.steps_ahead = std::min<int64_t>(room / step_bytes, tuning::kMostStepsAhead);
  // The block's sums take the place of the buffers, with 16 bytes for each element of a vector.
  const uint32_t cells =
      std::max(tiling.width > 1 ? args.steps_ahead * step_cells : 0, partials ? tiling.width : 0);
  const int64_t blocks = tiling.tiles * tiling.splits;
  if (blocks > INT32_MAX) return cudaErrorInvalidConfiguration;
  const auto kernel_for = is_backward(pass) ? backward_column_kernel : forward_column_kernel;
  const Kernel<ColumnArgs> kernel = kernel_for(pass, tiling.width, plan.in_double);
  if (cells * kThreadBytes > kMaxSharedBytes) allow_shared_bytes(kernel, kMaxRequestedSharedBytes);
  return launch(kernel, args,
                {static_cast<uint32_t>(blocks), tuning::kColumnThreads, cells * kThreadBytes, 1,
                 starts_early},
                stream);
}

}  // namespace

ColumnTiling tile_by_columns(const ChannelNormPlan& plan, ChannelPass pass, int multiprocessors) {
  ColumnTiling tiling = widest_matrix(plan);
  shape_block(tiling);
  tiling.tiles =
      ceil_div(tiling.sizes[0] * tiling.sizes[1] * tiling.sizes[2] / tiling.width, tiling.across);
  tiling.splits = splits_for(tiling, multiprocessors * tuning::column_blocks(is_backward(pass)));
  ColumnArgs unused;
  tiling.parts = number_parts(plan, tiling, unused);
  return tiling;
}

cudaError_t launch_channel_pass(const ChannelNormPlan& plan, ChannelPass pass,
                                const ColumnTiling& tiling, SumPair* partials, Stream stream) {
  // A kernel that writes a map reads its own before it waits, so it may follow only launch_groups.
  if (!is_summing(pass)) {
    const bool follows_groups = pass == ChannelPass::kNormalize || !plan.uses_running;
    return launch_columns(plan, pass, tiling, nullptr, follows_groups, stream);
  }
  if (partials != nullptr) {
    const bool waits_first = pass == ChannelPass::kStatistics;
    if (const cudaError_t status =
            launch_columns(plan, pass, tiling, partials, waits_first, stream))
      return status;
  }
  return launch_groups(plan, pass, partials, tiling.parts, stream);
}

cudaError_t launch_groups(const ChannelNormPlan& plan, ChannelPass pass, const SumPair* partials,
                          int64_t parts, Stream stream) {
  uint32_t threads = kWarp;
  const int64_t sums = partials != nullptr ? plan.group_size * parts : 0;
  while (threads < tuning::kGroupThreads && tuning::kSumsOfAGroupThread * threads < sums)
    threads *= 2;
  if (plan.groups() > INT32_MAX) return cudaErrorInvalidConfiguration;
  return launch(group_kernel_for(pass, plan.in_double), {plan, partials, parts},
                {static_cast<uint32_t>(plan.groups()), threads, 0, 1, partials != nullptr}, stream);
}

}  // namespace ne::cuda
