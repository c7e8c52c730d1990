#include "cuda/backward/launch.cuh"

template struct ne::cuda::GradientLauncher<ne::cuda::Format<double, 1, false>>;
