// The convolution kernels in bfloat16.
#include "cuda/convolution/kernels.cuh"

template struct ne::cuda::ConvolutionKernels<ne::DType::kBFloat16>;
