// The convolution kernels in float32.
#include "cuda/convolution/kernels.cuh"

template struct ne::cuda::ConvolutionKernels<ne::DType::kFloat32>;
