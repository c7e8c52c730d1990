// The variants of the generic kernel for vectors of float16 or bfloat16.
#include "cuda/elementwise/generic_kernel.cuh"

namespace ne::cuda {

template struct GenericVariant<Aligned8, tuning::generic::ManyAlignedTerms>;
template struct GenericVariant<Unaligned8, tuning::generic::LoneTerm>;
template struct GenericVariant<Unaligned8, tuning::generic::ManyTerms>;

}  // namespace ne::cuda
