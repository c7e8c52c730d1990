// The variants of the affine kernel.
#include "cuda/elementwise/affine_kernel.cuh"

namespace ne::cuda {

template struct AffineVariant<Aligned8, tuning::affine::LoneTerm>;
template struct AffineVariant<Aligned8, tuning::affine::TwoTerms>;
template struct AffineVariant<Aligned8, tuning::affine::ManyTerms>;
template struct AffineVariant<Unaligned8, tuning::affine::TwoUnalignedTerms>;
template struct AffineVariant<Aligned4, tuning::affine::LoneTerm>;
template struct AffineVariant<Aligned4, tuning::affine::ManyTerms>;

}  // namespace ne::cuda
