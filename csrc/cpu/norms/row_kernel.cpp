// Layer and RMS norm. Rows that need converting, or padding to whole vectors, go through buffers.
#include "cpu/common/map.h"
#include "cpu/common/parallel.h"
#include "cpu/kernels.h"
#include "cpu/norms/norms.h"
#include "math/row_statistics.h"

namespace ne::cpu::CPU_CAPABILITY {
namespace {

// A std::vector<Real> may start anywhere, and vectors that straddle cache lines are slow to store.
template <class Real>
class AlignedValues {
 public:
  explicit AlignedValues(int64_t count, Real value = 0)
      : vectors_(ceil_div(count, Vec<Real>::size()), Vec<Real>(value)) {}

  Real* data() { return reinterpret_cast<Real*>(vectors_.data()); }
  const Real* data() const { return reinterpret_cast<const Real*>(vectors_.data()); }

 private:
  std::vector<Vec<Real>> vectors_;
};

template <class Real>
class RowWorker {
 public:
  explicit RowWorker(const RowNormPlan& plan)
      : plan_(plan),
        pitch_(round_up(plan.length, V::size())),
        most_rows_(rows_in_tile(plan)),
        weight_(parameter(plan.weight, 1)),
        x_(most_rows_ * pitch_),
        other_(most_rows_ * pitch_),
        centers_(most_rows_) {}

  static int64_t rows_in_tile(const RowNormPlan& plan) {
    return std::clamp<int64_t>(tuning::kRowNormTile / plan.length, 1, plan.rows);
  }

  template <class Half>
  void normalize(int64_t first_row, int64_t end_row) {
    const AlignedValues<Real> bias = parameter(plan_.bias, 0);
    each_tile(first_row, end_row, [&] {
      Values<Real> x = values_of<Real, Half>(block(plan_.x), x_.data());
      if (plan_.residual.data != nullptr) {
        const auto own = in_place<Real, Half>(block(plan_.sum));
        x = map<Half>(rows_ * pitch_, own.value_or(Target{x_.data()}), std::plus<V>(), x,
                      values_of<Real, Half>(block(plan_.residual), other_.data()));
        // The norm is that of the sum as it is returned.
        if (!own) write(plan_.sum, x_.data()), view(x_, plan_.sum);
      }
      if (x.is_half) x = map<Half>(rows_ * pitch_, {x_.data()}, [](V a) { return a; }, x);
      const auto own = in_place<Real, Half>(block(plan_.out));
      if (own && own->is_half && pitch_ % kChunk<Real> == 0)
        return normalize_tile(static_cast<Half*>(own->data), x.as_run().data, bias.data());
      Real* const out = place_for(plan_.out);
      normalize_tile(out, x.as_run().data, bias.data());
      write(plan_.out, out);
    });
  }

  // `totals` receives the sums of dweight and dbias, as far as the plan wants them.
  NE_LOOP void differentiate(int64_t first_row, int64_t end_row, double* totals) {
    AlignedValues<Real> sums(2 * pitch_);
    Real *const dweight = sums.data(), *const dbias = dweight + pitch_;
    int64_t summed_rows = 0;
    each_tile(first_row, end_row, [&] {
      const Real *const xs = view(x_, plan_.x), *const grads = view(other_, plan_.grad);
      Real* const dx = place_for(plan_.dx);
      for (int64_t r = 0; r < rows_; ++r) {
        const Real *const x = xs + r * pitch_, *const grad = grads + r * pitch_;
        prefetch_next_tile(r, {plan_.x, plan_.grad, plan_.sum_grad, plan_.dx});
        const auto weighted = [&](int64_t i) {
          return V::loadu(grad + i) * V::loadu(weight_.data() + i);
        };
        const Real center = center_of(x);
        const auto [distance, square, g, dot] = means<4>([&](int64_t i, auto keep) {
          const V d = keep(V::loadu(x + i) - V(center)), g = keep(weighted(i));
          return std::array{d, d * d, g, g * d};
        });
        const RowGradient<Real> row({square, plan_.subtracts_mean ? distance : 0, plan_.eps}, dot,
                                    plan_.subtracts_mean ? g : 0);
        for (int64_t i = 0; i < pitch_; i += V::size()) {
          const V normalized = row.normalize(V::loadu(x + i) - V(center)),
                  incoming = V::loadu(grad + i);
          L::fma(incoming, normalized, V::loadu(dweight + i)).store(dweight + i);
          (incoming + V::loadu(dbias + i)).store(dbias + i);
          row.input_gradient(normalized, weighted(i)).store(dx + r * pitch_ + i);
        }
      }
      if (plan_.sum_grad.data != nullptr) add(dx, dx, view(other_, plan_.sum_grad));
      if (plan_.dx.data != nullptr) write(plan_.dx, dx);
      summed_rows += rows_;
      if (summed_rows < tuning::kAdditionsPerBlock && row_ + rows_ < end_row) return;
      for (int p = 0; p < plan_.parameter_grads; ++p) {
        for (int64_t i = 0; i < plan_.length; ++i)
          totals[p * plan_.length + i] += std::exchange(sums.data()[p * pitch_ + i], 0);
      }
      summed_rows = 0;
    });
  }

 private:
  using V = Vec<Real>;
  using L = Lanes<V>;

  // Each step takes all rows before the next begins, so that short rows do not wait for their own
  // sums and roots. With a half type, the rows must be whole chunks.
  template <class Out>
  NE_LOOP void normalize_tile(Out* out, const Real* xs, const Real* bias) {
    const Real* const weight = weight_.data();  // The stores cannot alias these copies.
    const int64_t pitch = pitch_, rows = rows_;
    const NextTile next_x = next_tile(plan_.x), next_residual = next_tile(plan_.residual),
                   next_sum = next_tile(plan_.sum), next_out = next_tile(plan_.out);
    Real* const centers = centers_.data();
    for (int64_t r = 0; r < rows; ++r) centers[r] = center_of(xs + r * pitch);
    statistics_.clear();
    for (int64_t r = 0; r < rows; ++r) {
      const auto [distance, square] = means<2>(
          [&, center = V(centers[r])](int64_t i, auto keep) {
            const V d = keep(V::loadu(xs + r * pitch + i) - center);
            return std::array{d, d * d};
          },
          [&](int64_t i) { next_x.fetch(r, i), next_residual.fetch(r, i); });
      statistics_.emplace_back(square, plan_.subtracts_mean ? distance : 0, plan_.eps);
    }
    for (int64_t r = 0; r < rows; ++r, xs += pitch, out += pitch) {
      const auto at = [&, row = statistics_[r], center = V(centers[r])](int64_t i) {
        return L::fma(row.normalize(V::loadu(xs + i) - center), V::loadu(weight + i),
                      V::loadu(bias + i));
      };
      int64_t i = 0;
      for (; i + kChunk<Real> <= pitch; i += kChunk<Real>) {
        next_sum.fetch(r, i), next_out.fetch(r, i);
        store_chunk(out + i, at(i), at(i + V::size()));
      }
      if constexpr (std::is_same_v<Out, Real>) {
        if (i < pitch) at(i).store(out + i);
      }
    }
  }

  // An operand's part of the next tile. The loops that work in the cache fetch it bit by bit.
  struct NextTile {
    const char* data;
    int64_t row_bytes, column_bytes;

    NE_INLINE void fetch(int64_t row, int64_t column) const {
      if (data == nullptr) return;
      prefetch<Cache::kL2>(data + row * row_bytes + column * column_bytes, 2 * sizeof(V));
    }
  };

  NextTile next_tile(const RowOperand& operand) const {
    if (operand.data == nullptr || plan_.length > tuning::kLongTile) return {};
    const int64_t size = size_of(operand.dtype);
    return {operand.data + (row_ + rows_) * operand.row * size, operand.row * size,
            operand.column * size};
  }

  AlignedValues<Real> parameter(const RowOperand& operand, Real otherwise) const {
    AlignedValues<Real> values(pitch_, otherwise);
    if (operand.data != nullptr)
      read_block(values.data(), {operand.data, operand.dtype, plan_.length, operand.column});
    return values;
  }

  template <class Body>
  void each_tile(int64_t first_row, int64_t end_row, Body&& body) {
    for (row_ = first_row; row_ < end_row; row_ += rows_)
      rows_ = std::min(most_rows_, end_row - row_), body();
  }

  Block block(const RowOperand& operand) const {
    return {operand.data + row_ * operand.row * size_of(operand.dtype),
            operand.dtype,
            plan_.length,
            operand.column,
            rows_,
            operand.row,
            pitch_};
  }

  // The tile's own memory, if that is laid out as the buffers are.
  Real* own_memory(const RowOperand& operand) const {
    if (operand.data == nullptr || operand.dtype != kDTypeOf<Real>) return nullptr;
    const Block own = block(operand);
    return own.is_run() ? reinterpret_cast<Real*>(own.data) : nullptr;
  }

  __attribute__((noinline)) const Real* view(AlignedValues<Real>& buffer,
                                             const RowOperand& operand) const {
    if (const Real* own = own_memory(operand)) return own;
    return read_block(buffer.data(), block(operand)), buffer.data();
  }

  Real* place_for(const RowOperand& result) {
    Real* const own = own_memory(result);
    return own != nullptr ? own : x_.data();
  }

  __attribute__((noinline)) void write(const RowOperand& result, const Real* from) const {
    if (from == x_.data()) write_block(block(result), from);
  }

  void add(Real* to, const Real* a, const Real* b) const {
    for (int64_t i = 0; i < rows_ * pitch_; i += V::size())
      (V::loadu(a + i) + V::loadu(b + i)).store(to + i);
  }

  // The memory would otherwise be idle while a tile is computed.
  void prefetch_next_tile(int64_t row_in_tile, std::initializer_list<RowOperand> operands) const {
    const int64_t row = row_ + most_rows_ + row_in_tile;
    for (const RowOperand& operand : operands) {
      if (operand.data == nullptr || operand.column != 1 || plan_.length > tuning::kLongTile)
        continue;
      const int64_t bytes = size_of(operand.dtype);
      prefetch<Cache::kL2>(operand.data + row * operand.row * bytes, plan_.length * bytes);
    }
  }

  Real center_of(const Real* x) const {
    if (!plan_.subtracts_mean) return 0;
    return means<1>([&](int64_t i, auto keep) { return std::array{keep(V::loadu(x + i))}; })[0];
  }

  // The means over a row of the vectors that terms_at(column, keep) gives. `keep` clears the lanes
  // beyond the row's end. Long rows are summed in blocks. Any at_chunk(column) runs once a chunk.
  template <size_t kCount, class TermsAt, class... AtChunk>
  std::array<Real, kCount> means(TermsAt terms_at, AtChunk... at_chunk) const {
    const int64_t whole = plan_.length - plan_.length % V::size();
    double totals[kCount] = {};
    for (int64_t i = 0; i < plan_.length;) {
      std::array<V, kCount> sums;
      sums.fill(V(0));
      const auto add = [&](const std::array<V, kCount>& terms) {
#pragma GCC unroll 4
        for (size_t j = 0; j < kCount; ++j) sums[j] = sums[j] + terms[j];
      };
      const int64_t end = std::min(whole, i + tuning::kAdditionsPerBlock * V::size());
      const auto keep_all = [](V x) { return x; };
      // Adding two vectors first halves the chain of additions, whose latency sets the time.
      for (; i + kChunk<Real> <= end; i += kChunk<Real>) {
        (at_chunk(i), ...);
        std::array<V, kCount> low = terms_at(i, keep_all);
        const std::array<V, kCount> high = terms_at(i + V::size(), keep_all);
#pragma GCC unroll 4
        for (size_t j = 0; j < kCount; ++j) low[j] = low[j] + high[j];
        add(low);
      }
      if (i < end) add(terms_at(i, keep_all)), i = end;
      if (i == whole && i < plan_.length) {
        add(terms_at(i, [&](V x) { return V::set(V(0), x, plan_.length - whole); }));
        i = plan_.length;
      }
#pragma GCC unroll 4
      for (size_t j = 0; j < kCount; ++j)
        totals[j] += at::vec::vec_reduce_all<Real>(std::plus<V>(), sums[j]);
    }
    std::array<Real, kCount> result;
    for (size_t j = 0; j < kCount; ++j) result[j] = totals[j] * inverse_length_;
    return result;
  }

  const RowNormPlan& plan_;
  const int64_t pitch_, most_rows_;
  const double inverse_length_ = 1.0 / plan_.length;
  const AlignedValues<Real> weight_;
  AlignedValues<Real> x_, other_, centers_;
  std::vector<RowStatistics<Real>> statistics_;
  int64_t row_ = 0, rows_ = 0;
};

template <class Real>
void run_row_norm(const RowNormPlan& plan, int64_t parts, double* partials) {
  if (plan.grad.data == nullptr) {
    const bool is_bfloat16 = plan.x.dtype == DType::kBFloat16 || plan.out.dtype == DType::kBFloat16;
    const int64_t grain = ceil_div(tuning::kGrain, 2 * plan.length);
    return with_half_type<Real>(is_bfloat16, [&](auto half) {
      parallel_for(0, plan.rows, grain, [&](int64_t first, int64_t end) {
        RowWorker<Real>(plan).template normalize<decltype(half)>(first, end);
      });
    });
  }
  parallel_for(0, parts, 1, [&](int64_t first, int64_t end) {
    RowWorker<Real> worker(plan);
    for (int64_t part = first; part < end; ++part) {
      worker.differentiate(plan.rows * part / parts, plan.rows * (part + 1) / parts,
                           partials + part * plan.parameter_grads * plan.length);
    }
  });
}

}  // namespace

void run(const RowNormPlan& plan, int64_t parts, double* partials) {
#ifdef CPU_CAPABILITY_DEFAULT
  if (plan.in_double) return run_row_norm<double>(plan, parts, partials);
#else
  if (plan.in_double) return DEFAULT::run(plan, parts, partials);
#endif
  run_row_norm<float>(plan, parts, partials);
}

}  // namespace ne::cpu::CPU_CAPABILITY
