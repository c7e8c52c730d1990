// The variants of the generic kernel for vectors of float32, and for single elements.
#include "cuda/elementwise/generic_kernel.cuh"

namespace ne::cuda {

template struct GenericVariant<Unaligned4, tuning::generic::TwoTerms>;
template struct GenericVariant<Unaligned4, tuning::generic::ManyTerms>;
template struct GenericVariant<ScalarFloat, tuning::generic::Scalars<float>>;
template struct GenericVariant<ScalarDouble, tuning::generic::Scalars<double>>;

}  // namespace ne::cuda
