// The one derivation kernel, which chooses its types at run time.
#include "cuda/derivation/kernel.cuh"

namespace ne::cuda {

Kernel<DerivationArgs> derivation_kernel_handle() { return handle_of(derivation_kernel); }

}  // namespace ne::cuda
