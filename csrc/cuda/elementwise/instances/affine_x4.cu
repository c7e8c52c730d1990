#include "cuda/elementwise/affine_launch.cuh"

template std::optional<cudaError_t> ne::cuda::launch_affine<ne::cuda::Format<float, 4, false>>(
    const ElementwisePlan&, cudaStream_t);
