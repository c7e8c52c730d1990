#include "cuda/backward/launch.cuh"

template struct ne::cuda::GradientLauncher<ne::cuda::Format<float, 4, false>>;
