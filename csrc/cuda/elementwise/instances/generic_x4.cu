#include "cuda/elementwise/generic_launch.cuh"

template cudaError_t ne::cuda::launch_format<ne::cuda::Format<float, 4, false>>(
    const ElementwisePlan&, cudaStream_t);
