// The four passes of batch and group norm over a tile; norms.h has the picture.
#include "cpu/common/activation_steps.h"
#include "cpu/common/parallel.h"
#include "cpu/elementwise/formula_pass.h"
#include "cpu/kernels.h"
#include "cpu/norms/norms.h"
#include "math/group_statistics.h"

namespace ne::cpu::CPU_CAPABILITY {
namespace {

struct LoneTeam {
  static int rank() { return 0; }
  static int size() { return 1; }
  static SumPair sum(SumPair pair, int) { return pair; }
  static void meet() {}

  static double read(char* data, DType dtype, int64_t index) {
    return first_element<double>({data + index * size_of(dtype), dtype, 1, 1});
  }
  static void write(char* data, DType dtype, int64_t index, double value) {
    write_block<double>({data + index * size_of(dtype), dtype, 1, 1}, &value);
  }
};

// A task's two sums for each of its cells. They are doubles, so the order hardly matters to them.
class CellSums {
 public:
  // pair_at(element of the tile, its channel) gives the two numbers to add.
  template <class PairAt>
  NE_LOOP void add(const ChannelTiles& tile, bool channels_innermost, PairAt pair_at) {
    const int64_t channels = tile.channels(), pixels = tile.pixels();
    if (channels_innermost) {
      int64_t pixel = 0;
      for (; pixel + kRows <= pixels; pixel += kRows) add_pixels<kRows>(pixel, channels, pair_at);
      for (; pixel < pixels; ++pixel) add_pixels<1>(pixel, channels, pair_at);
      return;
    }
    for (int64_t c = 0; c < channels; ++c) {
      double first = 0, second = 0;
#pragma omp simd reduction(+ : first, second)
      for (int64_t i = c * pixels; i < (c + 1) * pixels; ++i) {
        const auto terms = pair_at(i, c);
        first += terms.first, second += terms.second;
      }
      firsts_[c] += first, seconds_[c] += second;
    }
  }

  void move_to(SumPair* partials, const ChannelTiles& tile, int64_t part) {
    for (int64_t c = 0; c < tile.channels(); ++c) {
      partials[(tile.first_cell() + c) * tile.parts() + part] = {std::exchange(firsts_[c], 0),
                                                                 std::exchange(seconds_[c], 0)};
    }
  }

 private:
  // Taking several pixels at once spares loads and stores of the sums.
  static constexpr int kRows = 4;

  template <int kCount, class PairAt>
  NE_INLINE void add_pixels(int64_t pixel, int64_t channels, PairAt pair_at) {
#pragma omp simd
    for (int64_t c = 0; c < channels; ++c) {
      double first = firsts_[c], second = seconds_[c];
#pragma GCC unroll 4
      for (int p = 0; p < kCount; ++p) {
        const auto terms = pair_at((pixel + p) * channels + c, c);
        first += terms.first, second += terms.second;
      }
      firsts_[c] = first, seconds_[c] = second;
    }
  }

  double firsts_[tuning::kTile] = {}, seconds_[tuning::kTile] = {};
};

template <class Real, class Half>
class ChannelWorker {
 public:
  ChannelWorker(const ChannelNormPlan& plan, const ChannelTiles& tile) : plan_(plan), tile_(tile) {}

  void add_moments(CellSums& sums) {
    Values<Real> values = read(plan_.x, centered_);
    if (values.is_half)
      values = map<Half>(tile_.size(), {centered_.data}, [](V a) { return a; }, values);
    const Real* const x = values.as_run().data;
    const double* const origins = origins_.view(tile_.first_elements());
    sums.add(tile_, plan_.channels_innermost, [=](int64_t i, int64_t c) {
      const double distance = x[i] - origins[c];
      return std::pair(distance, distance * distance);
    });
  }

  void normalize() {
    const bool is_tiny = tile_.size() < kGroup<Real>;  // The pass takes whole groups of vectors.
    const auto read_for_pass = [&](const MapOperand& map, Buffer<Real>& buffer) {
      return is_tiny ? read_into(map, buffer) : read(map, buffer);
    };
    TermValues<Real> terms[2] = {{read_for_pass(plan_.x, centered_), scale(), shift()}};
    const bool has_residual = plan_.residual.data != nullptr;
    // Without a residual, the one activation can be the sum's, which has the faster loops.
    const bool is_lone = !has_residual && plan_.sum_activation.is_identity();
    if (!is_lone) terms[0].activation = narrowed<Real>(plan_.activation);
    if (has_residual) terms[1].x = read_for_pass(plan_.residual, other_);
    const Block out = tile_.block(plan_.out);
    const std::optional<Target> own = is_tiny ? std::nullopt : in_place<Real, Half>(out);
    const FormulaPass<Real, Half> pass{
        terms,
        terms + 1 + has_residual,
        Fold::kSum,
        1,
        narrowed<Real>(is_lone ? plan_.activation : plan_.sum_activation),
        center()};
    pass.run(tile_.size(), own.value_or(Target{values_.data}));
    if (!own) write_block(out, values_.data);
  }

  void add_gradient_sums(CellSums& sums) {
    const Real* const x = centered().as_run().data;
    const Real* const grad = gradient().as_run().data;
    sums.add(tile_, plan_.channels_innermost, [=](int64_t i, int64_t) {
      return std::pair(double{grad[i]}, double{grad[i]} * x[i]);
    });
  }

  void write_input_gradient() {
    const Values<Real> x = centered(), grad = gradient();
    const Block dx = tile_.block(plan_.dx);
    const std::optional<Target> own = in_place<Real, Half>(dx);
    const Target to = own.value_or(Target{values_.data});
    if (plan_.uses_running) {
      map<Half>(tile_.size(), to, std::multiplies<V>(), grad, scale());
    } else {
      const auto with_slopes = [](V g, V by, V d, V slope, V offset) {
        return L::fma(g, by, L::fma(d, slope, offset));
      };
      map<Half>(tile_.size(), to, with_slopes, grad, scale(), x.as_run(),
                cells(slope_, plan_.slopes, &CellSlope<Real>::slope),
                cells(offset_, plan_.slopes, &CellSlope<Real>::offset));
    }
    if (!own) write_block(dx, values_.data);
  }

 private:
  using V = Vec<Real>;
  using L = Lanes<V>;

  Values<Real> read(const MapOperand& map, Buffer<Real>& buffer) {
    return values_of<Real, Half>(tile_.block(map), buffer.data);
  }
  Values<Real> read_into(const MapOperand& map, Buffer<Real>& buffer) {
    return read_block(buffer.data, tile_.block(map)), Values<Real>{buffer.data};
  }

  template <class Entry>
  Run<Real> cells(CachedBuffer<Real>& buffer, void* table, Real Entry::* member) {
    Block block = tile_.cell_block(table, member);
    if (tile_.channels() > 1) return {buffer.view(block)};
    // One group of a constant stands for the whole tile.
    return {buffer.view({block.data, block.dtype, kGroup<Real>, 0}), 0};
  }
  Run<Real> center() { return cells(center_, plan_.affines, &CellAffine<Real>::center); }
  Run<Real> scale() { return cells(scale_, plan_.affines, &CellAffine<Real>::scale); }
  Run<Real> shift() { return cells(shift_, plan_.affines, &CellAffine<Real>::shift); }

  Values<Real> centered() {
    return map<Half>(tile_.size(), {centered_.data}, std::minus<V>(), read(plan_.x, centered_),
                     center());
  }

  // Takes the incoming gradient back through the activations. centered() must have been called.
  Values<Real> gradient() {
    const int64_t count = tile_.size();
    const Values<Real> x = {centered_.data};
    Values<Real> grad = read(plan_.grad, grad_);
    if (plan_.sum_activation.kind == ActivationKind::kRelu) {
      grad = map<Half>(
          count, {grad_.data}, [](V g, V out) { return math::relu_gradient(out, g); }, grad,
          read(plan_.out, other_));
    } else {
      if (grad.is_half) grad = map<Half>(count, {grad_.data}, [](V g) { return g; }, grad);
      if (!plan_.sum_activation.is_identity()) {
        const auto affine = [](V d, V s, V b) { return L::fma(d, s, b); };
        Values<Real> sum = map<Real>(count, {values_.data}, affine, x, scale(), shift());
        sum = activate(count, values_.data, plan_.activation, sum);
        if (plan_.residual.data != nullptr)
          sum = map<Real>(count, {values_.data}, std::plus<V>(), sum,
                          read_into(plan_.residual, other_).as_run());
        grad = chain_rule(count, grad_.data, plan_.sum_activation, sum, grad);
      }
    }
    if (plan_.dresidual.data != nullptr)
      write_block(tile_.block(plan_.dresidual), grad.as_run().data);
    if (plan_.activation.is_identity()) return grad;
    return affine_chain_rule(count, grad_.data, plan_.activation, x, scale(), shift(), grad);
  }

  const ChannelNormPlan& plan_;
  const ChannelTiles& tile_;
  Buffer<Real> centered_, grad_, values_, other_;
  CachedBuffer<Real> center_, scale_, shift_, slope_, offset_;
  CachedBuffer<double> origins_;
};

template <class Real, class Half>
void run_tasks(const ChannelNormPlan& plan, ChannelPass pass, const ChannelTiles& tiles,
               SumPair* partials) {
  parallel_for(0, tiles.tasks(), tiles.grain(), [&](int64_t first, int64_t end) {
    ChannelTiles tile = tiles;
    ChannelWorker<Real, Half> worker(plan, tile);
    std::optional<CellSums> sums;
    if (partials != nullptr) sums.emplace();
    const auto compute = [&] {
      if (pass == ChannelPass::kStatistics) worker.add_moments(*sums);
      if (pass == ChannelPass::kNormalize) worker.normalize();
      if (pass == ChannelPass::kGradientSums) worker.add_gradient_sums(*sums);
      if (pass == ChannelPass::kInputGradient) worker.write_input_gradient();
    };
    for (int64_t task = first; task < end; ++task) {
      tile.walk(task, compute, [&](int64_t part) {
        if (sums) sums->move_to(partials, tile, part);
      });
    }
  });
}

template <class Real, class Half>
void run_channel_pass(const ChannelNormPlan& plan, ChannelPass pass) {
  const ChannelTiles tiles(plan);
  if (!is_summing(pass)) return run_tasks<Real, Half>(plan, pass, tiles, nullptr);
  std::vector<SumPair> partials;
  if (plan.takes_sums(pass)) {
    partials.resize(plan.cells() * tiles.parts());
    run_tasks<Real, Half>(plan, pass, tiles, partials.data());
  }
  const int64_t grain = ceil_div(tuning::kGrain, plan.group_size * (tiles.parts() + 16));
  parallel_for(0, plan.groups(), grain, [&](int64_t first, int64_t end) {
    for (int64_t group = first; group < end; ++group) {
      const GroupFinisher<Real, LoneTeam> finisher(plan, partials.data(), tiles.parts(), group);
      pass == ChannelPass::kStatistics ? finisher.find_affines([] {}) : finisher.find_slopes([] {});
    }
  });
}

}  // namespace

void run(const ChannelNormPlan& plan, ChannelPass pass) {
#ifdef CPU_CAPABILITY_DEFAULT
  if (plan.in_double) return run_channel_pass<double, double>(plan, pass);
#else
  if (plan.in_double) return DEFAULT::run(plan, pass);
#endif
  with_half_type<float>(plan.x.dtype == DType::kBFloat16,
                        [&](auto half) { run_channel_pass<float, decltype(half)>(plan, pass); });
}

}  // namespace ne::cpu::CPU_CAPABILITY
