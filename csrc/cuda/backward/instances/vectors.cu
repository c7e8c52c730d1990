// The backward kernels for vectors.
#include "cuda/backward/kernels.cuh"

namespace ne::cuda {

template struct GradientKernels<Aligned8>;
template struct GradientKernels<Aligned4>;

}  // namespace ne::cuda
