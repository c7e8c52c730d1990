// The arguments of the kernels in this folder.
#pragma once

#include "cuda/norms/norms.h"

namespace ne::cuda {

// A map as the column walk sees it. The strides are in bytes.
struct ColumnOperand {
  char* data;
  DType dtype;
  int64_t strides[3], row;
  int64_t round;  // from one of a thread's rows to its next; negative if it walks upwards
  int place;      // among the inputs that are given
};

// The inputs of the column walk. Behind a final ReLU, the saved result stands in for the residual.
enum ColumnInput { kColumnX, kColumnResidual, kColumnGrad, kColumnSecondGrad, kColumnDirectDx };

struct ColumnArgs {
  ColumnTiling tiling;
  // A column's cell, and its first place among that cell's partial sums, are linear in its three
  // coordinates. Each such place is followed by those of the other threads on the column.
  uint32_t cell_strides[3], part_strides[3];
  ColumnOperand inputs[kColumnDirectDx + 1], result, dresidual;
  int input_count, steps_ahead;
  // In a round, each thread on a column takes one row.
  int whole_rounds, rows_in_last_round;
  ActivationOf<float> activations[2];  // before and after the sum
  ActivationOf<double> double_activations[2];
  bool has_slopes;  // The statistics depend on x, so its gradient has their share too.
  const void *affines, *slopes;
  SumPair* partials;
};

struct GroupArgs {
  ChannelNormPlan plan;
  const SumPair* partials;
  int64_t parts;
};

struct RowArgs {
  RowNormPlan plan;  // with its strides in bytes
  double inverse_length;
  RowTiling tiling;
  void* partials;
};

// instances/ has these. Vectors of 8 hold half types, and vectors of 4 any mix of tuned types.
Kernel<ColumnArgs> forward_column_kernel(ChannelPass pass, int width, bool in_double);
Kernel<ColumnArgs> backward_column_kernel(ChannelPass pass, int width, bool in_double);
Kernel<GroupArgs> group_kernel_for(ChannelPass pass, bool in_double);
Kernel<RowArgs> row_kernel_for(const RowNormPlan& plan, const RowTiling& tiling);

}  // namespace ne::cuda
