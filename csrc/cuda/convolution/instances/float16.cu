// The convolution kernels in float16.
#include "cuda/convolution/kernels.cuh"

template struct ne::cuda::ConvolutionKernels<ne::DType::kFloat16>;
