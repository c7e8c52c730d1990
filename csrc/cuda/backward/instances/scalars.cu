// The backward kernels for single elements.
#include "cuda/backward/kernels.cuh"

namespace ne::cuda {

template struct GradientKernels<ScalarFloat>;
template struct GradientKernels<ScalarDouble>;

}  // namespace ne::cuda
