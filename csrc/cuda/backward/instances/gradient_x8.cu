#include "cuda/backward/launch.cuh"

template struct ne::cuda::GradientLauncher<ne::cuda::Format<float, 8, false>>;
