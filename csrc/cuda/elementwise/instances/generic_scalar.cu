#include "cuda/elementwise/generic_launch.cuh"

template cudaError_t ne::cuda::launch_generic<ne::cuda::Format<float, 1, false>>(
    const ElementwisePlan&, cudaStream_t);
