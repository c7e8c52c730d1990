// The variants of the direct kernel.
#include "cuda/elementwise/direct_kernel.cuh"

namespace ne::cuda {

template struct DirectVariant<DirectFormat<4, kVectorRank>>;
template struct DirectVariant<DirectFormat<1, kVectorRank>>;
template struct DirectVariant<DirectFormat<8, kUpsampledRank>>;
template struct DirectVariant<DirectFormat<4, kUpsampledRank>>;

}  // namespace ne::cuda
