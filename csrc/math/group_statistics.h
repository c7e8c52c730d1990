// The step between the two passes over a batch or group norm's data. It adds up the partial sums
// of one group's cells, in double, and turns them into the coefficients of the next pass.
//
// A Team is the threads that share a group: a block on CUDA, and one thread on the CPU. It has
// rank(), size(), sum(sums, width) over each run of `width` ranks, meet() as a barrier, and read
// and write for one element of any floating-point type.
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
        sample_(first_cell_ / plan.channels),
        first_channel_(first_cell_ - sample_ * plan.channels),
        count_(double(plan.cell_size()) * plan.group_size),
        first_weight_(read(plan.weight, 0, 1)) {}

  // `await` is called once all that does not depend on the partial sums has been read.
  template <class Await>
  NE_INLINE void find_affines(Await&& await) const {
    const double running_mean = read(plan_.running_mean, 0, 0);
    const double running_var = read(plan_.running_var, 0, 1), first_bias = read(plan_.bias, 0, 0);
    const double origin = plan_.uses_running ? running_mean : first_element(0);
    const double share = 1 / count_, unbiased = count_ / (count_ - 1);
    double mean_offset = 0, variance = running_var;
    await();
    if (!plan_.uses_running) {
      const SumPair total = sum_over_cells([&](int64_t i, SumPair sums) {
        // This moves the cell's sums from its own first element to the group's.
        const double move = i == 0 ? 0 : first_element(i) - origin,
                     moved = sums.first + plan_.cell_size() * move;
        if (has_addend()) cell_mean(i) = moved / plan_.cell_size();
        return SumPair{moved, sums.second + move * (sums.first + moved)};
      });
      mean_offset = total.first * share;
      variance = total.second * share - mean_offset * mean_offset;
      if (variance < 0) variance = 0;
      if (Team::rank() == 0 && plan_.running_mean.data != nullptr) {
        update(plan_.running_mean, running_mean, origin + mean_offset);
        update(plan_.running_var, running_var, variance * unbiased);
      }
    }
    const double inverse = 1 / std::sqrt(variance + plan_.eps);
    if (Team::rank() == 0) inverse_deviation() = inverse;
    if (has_addend()) Team::meet();
    for (int64_t i = Team::rank(); i < plan_.group_size; i += Team::size()) {
      const double own_origin = origin - addend(i);
      const Real center = own_origin + mean_offset;
      const double rest = (center == own_origin ? 0 : own_origin - center) + mean_offset;
      const double scale = weight(i) * inverse, bias = i == 0 ? first_bias : read(plan_.bias, i, 0);
      affine(i) = {center, Real(scale), Real(bias - (rest == 0 ? 0 : rest * scale)), Real(rest)};
      if (has_addend()) cell_mean(i) -= mean_offset;
    }
  }

  template <class Await>
  NE_INLINE void find_slopes(Await&& await) const {
    const double inverse = inverse_deviation(), first_rest = affine(0).mean_rest;
    const auto rest = [&](int64_t i) { return has_addend() ? affine(i).mean_rest : first_rest; };
    Real* const grads = static_cast<Real*>(plan_.parameter_grads) + first_cell_;
    const double share = 1 / count_;
    await();
    const SumPair total = sum_over_cells([&](int64_t i, SumPair sums) {
      const double dbias = sums.first, dweight = (sums.second - rest(i) * sums.first) * inverse;
      grads[i] = dweight, grads[plan_.cells() + i] = dbias;
      return SumPair{weight(i) * dbias, weight(i) * dweight};
    });
    const double slope = -inverse * inverse * total.second * share;
    const double offset = -inverse * total.first * share;
    if (has_addend()) Team::meet();
    for (int64_t i = Team::rank(); i < plan_.group_size; i += Team::size()) {
      static_cast<CellSlope<Real>*>(plan_.slopes)[first_cell_ + i] = {
          Real(slope), Real(offset - slope * rest(i))};
      // The addend's gradient is the sum of dx over its cell.
      if (has_addend()) {
        grads[2 * plan_.cells() + i] = weight(i) * inverse * grads[plan_.cells() + i] +
                                       plan_.cell_size() * (slope * cell_mean(i) + offset);
      }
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

  NE_INLINE bool has_addend() const { return plan_.addend.data != nullptr; }
  NE_INLINE double addend(int64_t i) const { return has_addend() ? read(plan_.addend, i) : 0; }
  NE_INLINE double first_element(int64_t i) const { return read(plan_.x, i) + addend(i); }
  NE_INLINE double weight(int64_t i) const {
    return i == 0 ? first_weight_ : read(plan_.weight, i, 1);
  }

  NE_INLINE double read(const MapOperand& map, int64_t i) const {
    return Team::read(map.data, map.dtype,
                      sample_ * map.sample + (first_channel_ + i) * map.channel);
  }

  NE_INLINE double read(const VectorOperand& vector, int64_t i, double otherwise) const {
    if (vector.data == nullptr) return otherwise;
    return Team::read(vector.data, vector.dtype, (first_channel_ + i) * vector.stride);
  }

  NE_INLINE void update(const VectorOperand& running, double old, double value) const {
    Team::write(running.data, running.dtype, first_channel_ * running.stride,
                (1 - plan_.momentum) * old + plan_.momentum * value);
  }

  NE_INLINE Real& inverse_deviation() const {
    return static_cast<Real*>(plan_.inverse_deviations)[group_];
  }
  NE_INLINE CellAffine<Real>& affine(int64_t i) const {
    return static_cast<CellAffine<Real>*>(plan_.affines)[first_cell_ + i];
  }
  NE_INLINE Real& cell_mean(int64_t i) const {
    return static_cast<Real*>(plan_.cell_means)[first_cell_ + i];
  }

  const ChannelNormPlan& plan_;
  const SumPair* const partials_;
  const int64_t parts_, group_, first_cell_, sample_, first_channel_;
  const double count_;  // of the group's elements
  const double first_weight_;
};

}  // namespace ne
