// The step between the two passes over a batch or group norm's data. It adds up the partial sums
// of one group's cells, in double, and turns them into the coefficients of the next pass.
//
// A Team is the threads that share a group: a block on CUDA, and one thread on the CPU. It has
// rank(), size(), sum(sums, width) over each run of `width` ranks, and read and write for one
// element of any floating-point type.
#pragma once

#include <cmath>

#include "plan/channel_norm_plan.h"

namespace ne {

// The forward pass sums d and d^2, where d is x less the first element of its cell. The backward
// pass sums g and g * (x - center). Both leave `parts` of these for each cell.
struct alignas(16) SumPair {
  double first = 0, second = 0;

  NE_INLINE void add(const SumPair& other) { first += other.first, second += other.second; }
};

template <class Real, class Team>
class GroupFinisher {
 public:
  NE_INLINE GroupFinisher(const ChannelNormPlan& plan, const SumPair* partials, int64_t parts,
                          int64_t group)
      : plan_(plan),
        partials_(partials),
        parts_(parts),
        group_(group),
        first_cell_(group * plan.group_size),
        first_channel_(first_cell_ % plan.channels),
        count_(double(plan.cell_size()) * plan.group_size) {}

  NE_INLINE void find_affines() const {
    double origin, mean_offset = 0, variance;
    if (plan_.uses_running) {
      origin = read(plan_.running_mean, 0, 0), variance = read(plan_.running_var, 0, 1);
    } else {
      origin = first_element(0);
      const SumPair total = sum_over_cells([&](int64_t i, SumPair sums) {
        // This moves the cell's sums from its own first element to the group's.
        const double move = first_element(i) - origin,
                     moved = sums.first + plan_.cell_size() * move;
        return SumPair{moved, sums.second + move * (sums.first + moved)};
      });
      mean_offset = total.first / count_;
      variance = total.second / count_ - mean_offset * mean_offset;
      if (variance < 0) variance = 0;
      if (Team::rank() == 0 && plan_.running_mean.data != nullptr) {
        update(plan_.running_mean, origin + mean_offset);
        update(plan_.running_var, variance * count_ / (count_ - 1));
      }
    }
    const Real center = origin + mean_offset;
    const double rest = (center == origin ? 0 : origin - center) + mean_offset;
    const double inverse = 1 / std::sqrt(variance + plan_.eps);
    if (Team::rank() == 0) inverse_deviation() = inverse;
    for (int64_t i = Team::rank(); i < plan_.group_size; i += Team::size()) {
      const double scale = read(plan_.weight, i, 1) * inverse;
      const double shift = read(plan_.bias, i, 0) - (rest == 0 ? 0 : rest * scale);
      affine(i) = {center, Real(scale), Real(shift), Real(rest)};
    }
  }

  NE_INLINE void find_slopes() const {
    const double inverse = inverse_deviation(), rest = affine(0).mean_rest;
    Real* const grads = static_cast<Real*>(plan_.parameter_grads) + first_cell_;
    const SumPair total = sum_over_cells([&](int64_t i, SumPair sums) {
      const double dbias = sums.first, dweight = (sums.second - rest * sums.first) * inverse;
      grads[i] = dweight, grads[plan_.cells() + i] = dbias;
      const double weight = read(plan_.weight, i, 1);
      return SumPair{weight * dbias, weight * dweight};
    });
    const double slope = -inverse * inverse * total.second / count_;
    const double offset = -inverse * total.first / count_ - slope * rest;
    for (int64_t i = Team::rank(); i < plan_.group_size; i += Team::size()) {
      static_cast<CellSlope<Real>*>(plan_.slopes)[first_cell_ + i] = {Real(slope), Real(offset)};
    }
  }

 private:
  // Adds up share(i, the sums of cell i) over the group. One thread makes the call for each cell.
  template <class Share>
  NE_INLINE SumPair sum_over_cells(Share&& share) const {
    int width = Team::size();  // the threads that add up one cell's parts
    while (width > 1 && width * plan_.group_size > Team::size()) width /= 2;
    const int lane = Team::rank() % width;
    SumPair total;
    for (int64_t first = 0; first < plan_.group_size; first += Team::size() / width) {
      const int64_t i = first + Team::rank() / width, parts = i < plan_.group_size ? parts_ : 0;
      SumPair sums;
#pragma unroll 4
      for (int64_t p = lane; p < parts; p += width)
        sums.add(partials_[(first_cell_ + i) * parts + p]);
      sums = Team::sum(sums, width);
      if (lane == 0 && parts > 0) total.add(share(i, sums));
    }
    return Team::sum(total, Team::size());
  }

  NE_INLINE double first_element(int64_t i) const {
    const MapOperand& x = plan_.x;
    return Team::read(x.data, x.dtype,
                      first_cell_ / plan_.channels * x.sample + (first_channel_ + i) * x.channel);
  }

  NE_INLINE double read(const VectorOperand& vector, int64_t i, double otherwise) const {
    if (vector.data == nullptr) return otherwise;
    return Team::read(vector.data, vector.dtype, (first_channel_ + i) * vector.stride);
  }

  NE_INLINE void update(const VectorOperand& running, double value) const {
    Team::write(running.data, running.dtype, first_channel_ * running.stride,
                (1 - plan_.momentum) * read(running, 0, 0) + plan_.momentum * value);
  }

  NE_INLINE Real& inverse_deviation() const {
    return static_cast<Real*>(plan_.inverse_deviations)[group_];
  }
  NE_INLINE CellAffine<Real>& affine(int64_t i) const {
    return static_cast<CellAffine<Real>*>(plan_.affines)[first_cell_ + i];
  }

  const ChannelNormPlan& plan_;
  const SumPair* const partials_;
  const int64_t parts_, group_, first_cell_, first_channel_;
  const double count_;  // of the group's elements
};

}  // namespace ne
