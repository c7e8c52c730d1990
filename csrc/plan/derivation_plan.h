// What a fused graph derives from the model's weights at the start of each call, as plain data.
//
// A job runs a short list of steps, in double, for each index of some vectors. For a batch norm it
// loads four vectors, and stores weight / sqrt(variance + eps) and bias - mean * that. A job may
// also fold: it then multiplies each row of a convolution's weight by one of its results,
// and may turn it into channels_last.
#pragma once

#include <cstdint>
#include <vector>

#include "plan/dtype.h"

namespace ne {

enum class StepKind : uint8_t {
  kLoad,  // from the job's operand number `right`
  kNumber,
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kRoot,
  kMagnitude,
  kRound,  // to the DType `right`
  kStore,  // `left`, into the job's operand number `right`
  kLimit,  // The job fails if the magnitude of `left` exceeds the number.
};

// `left` and `right` name the results of earlier steps.
struct DerivationStep {
  StepKind kind;
  uint8_t left, right;
  double number;
};

// Their results fit the kilobyte of stack that CUDA reserves for each thread anyway.
constexpr int kMostDerivationSteps = 96;

// The stride is in bytes, from one index or one row to the next.
struct DerivationOperand {
  char* data;
  int32_t stride;
  DType dtype;
};

struct DerivationJob {
  int32_t first_step, first_operand;
  int32_t length;
  // In a fold, the first two operands are the weight and the result, whose rows are this long.
  int32_t columns;
  // If this is above 1, a row holds as many taps for each channel in turn. The result's row then
  // holds all channels for each tap, as in channels_last.
  int16_t taps;
  uint8_t steps, operands;
  // The steps that give a row's factor, and the least root mean square at which a float16 row
  // keeps enough digits. Step 0 never gives the latter, so 0 says that there is no such check.
  uint8_t factor, faintest;
};

struct DerivationPlan {
  std::vector<DerivationStep> steps;
  std::vector<DerivationOperand> operands;
  std::vector<DerivationJob> jobs;
  // Job j sets failures[j * failure_stride] if it fails. With a stride of 0 they share one flag.
  uint8_t* failures;
  int32_t failure_stride;
};

}  // namespace ne
