// Works out from sizes, strides and addresses how a kernel can walk its operands.
#pragma once

#include "cuda/common/operand_args.h"

namespace ne::cuda {

// Says how an operand can be read in vectors of `width`. `covered` is covered_by() of its term.
Access access_of(const Geometry& geometry, const Operand& operand, int width, int stream_bytes,
                 int64_t covered);
// Says whether the operand has gaps between its rows, and a row may start or end inside a sector.
bool splits_sectors(const Geometry& geometry, const Operand& operand);

// Returns the dimension to halve if indices or byte offsets exceed 32 bits, and otherwise kNone.
int dim_to_split(const Geometry& geometry);
inline bool fits_32_bits(const Geometry& geometry) {
  return dim_to_split(geometry) == Geometry::kNone;
}

// Returns how many elements of each channel period a narrow term has, or 0 for any other term.
int64_t covered_by(const Geometry& geometry, const TermPlan& term);

// Each slab has `size` indices of dimension `dim`, though the last ones may have fewer.
struct SlabCut {
  int dim;
  int64_t size;
};

SlabCut cut_into_slabs(const Geometry& geometry, int width, int slabs);

bool suits_cut_within_samples(const Geometry& geometry, int width, int slabs);

}  // namespace ne::cuda
