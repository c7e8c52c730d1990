// Works out from sizes, strides and addresses how a kernel can walk its operands.
#pragma once

#include "cuda/common/operand_args.h"

namespace ne::cuda {

// How an operand can be read in vectors of `width`; `covered` is its term's, or 0 if not narrow.
Access access_of(const Geometry& geometry, const Operand& operand, int width, int stream_bytes,
                 int64_t covered);
// Whether the operand's rows lie apart, and start or end inside a sector.
bool splits_sectors(const Geometry& geometry, const Operand& operand);

// The dimension to halve so that indices and byte offsets come nearer to 32 bits, or kNone if they
// fit already.
int dim_to_split(const Geometry& geometry);
inline bool fits_32_bits(const Geometry& geometry) {
  return dim_to_split(geometry) == Geometry::kNone;
}

int64_t covered_by(const Geometry& geometry, const TermPlan& term);

// A slab has `size` of dimension `dim`; the last ones may have less.
struct SlabCut {
  int dim;
  int64_t size;
};

SlabCut cut_into_slabs(const Geometry& geometry, int width, int slabs);

bool suits_cut_within_samples(const Geometry& geometry, int width, int slabs);

}  // namespace ne::cuda
