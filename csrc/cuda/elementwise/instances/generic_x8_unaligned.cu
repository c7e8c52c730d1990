#include "cuda/elementwise/generic_launch.cuh"

template cudaError_t ne::cuda::launch_generic<ne::cuda::Format<float, 8, true>>(
    const ElementwisePlan&, cudaStream_t);
