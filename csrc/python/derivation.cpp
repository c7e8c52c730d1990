// A Derivation holds the jobs of one fused graph (see plan/derivation_plan.h), but no tensor. Each
// call hands it the weights, and gets fresh results. It goes around the dispatcher, where the
// hundreds of tensors of one model would cost more than the kernel.
#include "python/derivation.h"

#include <ATen/EmptyTensor.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>

#include <map>

#include "backends/operands.h"

namespace ne::python {
namespace {

namespace py = pybind11;

// Compiles the formulas of _fusion/graph/vectors.py into one job's steps. Equal ones share a step.
class JobCompiler {
 public:
  // `sources` numbers the nodes that the derivation loads, in the order of its inputs.
  explicit JobCompiler(py::dict sources) : sources_(std::move(sources)) {
    add({StepKind::kNumber});  // To a fold, step 0 means that there is none.
  }

  std::vector<DerivationStep> steps;
  std::vector<int> operands;  // an input's index, or the complement of a result's

  uint8_t add(const DerivationStep& step) {
    TORCH_CHECK(steps.size() < kMostDerivationSteps, "a derivation has too many steps");
    return steps.push_back(step), steps.size() - 1;
  }

  uint8_t add_operand(int operand) { return operands.push_back(operand), operands.size() - 1; }

  uint8_t add_source(py::handle node) {
    return add_operand(sources_.attr("setdefault")(node, sources_.size()).cast<int>());
  }

  uint8_t compute(const py::tuple& formula) {
    if (!known_.contains(formula)) known_[formula] = add(step_for(formula));
    return known_[formula].cast<uint8_t>();
  }

 private:
  DerivationStep step_for(const py::tuple& formula) {
    static const std::map<std::string, StepKind> kArithmetic = {
        {"add", StepKind::kAdd},           {"subtract", StepKind::kSubtract},
        {"multiply", StepKind::kMultiply}, {"divide", StepKind::kDivide},
        {"root", StepKind::kRoot},         {"magnitude", StepKind::kMagnitude}};
    const std::string kind = formula[0].cast<std::string>();
    if (kind == "load") return {StepKind::kLoad, 0, add_source(formula[1])};
    if (kind == "number") return {StepKind::kNumber, 0, 0, formula[1].cast<double>()};
    const uint8_t left = compute(formula[1]);
    if (kind == "round")
      return {StepKind::kRound, left, uint8_t(*kernel_dtype(formula[2].cast<at::ScalarType>()))};
    return {kArithmetic.at(kind), left, formula.size() > 2 ? compute(formula[2]) : uint8_t{0}};
  }

  py::dict sources_, known_;
};

class Derivation {
 public:
  using SizesAndStrides = std::pair<std::vector<int64_t>, std::vector<int64_t>>;
  // The weight's node, the formulas of a row's factor and of its least root mean square, and the
  // job's taps.
  using Fold = std::tuple<py::object, py::tuple, std::optional<py::tuple>, int16_t>;

  explicit Derivation(at::Device device) : device_(device) {}

  py::dict sources;

  // `layouts` has that of any folded weight, and then those of the vectors.
  void add_job(const std::vector<SizesAndStrides>& layouts, at::ScalarType dtype,
               const std::optional<Fold>& fold, const std::vector<py::tuple>& vectors,
               const std::vector<std::pair<py::tuple, double>>& limits) {
    if (!device_.is_cpu() && !alarm_) alarm_ = cuda::next_host_flag(device_);
    JobCompiler compiler(sources);
    auto layout = layouts.begin();
    const auto add_result = [&] {
      results_.push_back({layout->first, layout->second, dtype, bytes_});
      const int64_t bytes = c10::multiply_integers((layout++)->first) * c10::elementSize(dtype);
      bytes_ += round_up(bytes, kAlignment);
      return compiler.add_operand(~int(results_.size() - 1));
    };
    DerivationJob job = {0, int32_t(operands_.size())};
    const int64_t elements = c10::multiply_integers(layouts.at(0).first);
    job.length = fold ? layouts[0].first.at(0) : elements;
    if (fold) {
      const auto& [weight, factor, faintest, taps] = *fold;
      compiler.add_source(weight), add_result();
      job.columns = elements / job.length, job.taps = taps, job.factor = compiler.compute(factor);
      job.faintest = faintest ? compiler.compute(*faintest) : 0;
    }
    for (const py::tuple& formula : vectors)
      compiler.add({StepKind::kStore, compiler.compute(formula), add_result()});
    for (const auto& [formula, bound] : limits)
      compiler.add({StepKind::kLimit, compiler.compute(formula), 0, bound});
    job.first_step = place_of(compiler.steps);
    job.steps = compiler.steps.size(), job.operands = compiler.operands.size();
    blank_.jobs.push_back(job);
    operands_.insert(operands_.end(), compiler.operands.begin(), compiler.operands.end());
  }

  // On the CPU a failing job gives None. On CUDA it raises the alarm, once the GPU gets there.
  // The alarm then stays raised, so that no thread can take it from another.
  py::object run(const py::args& inputs) const {
    uint8_t has_failed = 0;
    std::vector<at::Tensor> tensors = launch(inputs, alarm_ ? alarm_ : &has_failed, 0);
    if (has_failed) return py::none();
    py::tuple results(results_.size());
    for (size_t i = 0; i < results_.size(); ++i)
      PyTuple_SET_ITEM(results.ptr(), i, THPVariable_Wrap(std::move(tensors[inputs.size() + i])));
    return results;
  }

  bool has_alarm() const { return alarm_ && *static_cast<volatile uint8_t*>(alarm_); }

  // Sets each failing job's flag in `failures`, which is a vector of bytes on the device.
  void find_failures(const at::Tensor& failures, const py::args& inputs) const {
    TORCH_CHECK(failures.device() == device_ && failures.nbytes() == blank_.jobs.size(),
                "a derivation needs a flag for each job");
    launch(inputs, static_cast<uint8_t*>(failures.data_ptr()), 1);
  }

 private:
  static constexpr int64_t kAlignment = 128;

  struct Result {
    std::vector<int64_t> sizes, strides;
    at::ScalarType dtype;
    int64_t offset;  // in bytes
  };

  // Most jobs have the same steps as an earlier one.
  int32_t place_of(const std::vector<DerivationStep>& steps) {
    const auto is_same = [](const DerivationStep& a, const DerivationStep& b) {
      return a.kind == b.kind && a.left == b.left && a.right == b.right && a.number == b.number;
    };
    for (const DerivationJob& job : blank_.jobs) {
      const auto first = blank_.steps.begin() + job.first_step;
      if (std::equal(steps.begin(), steps.end(), first, first + job.steps, is_same))
        return job.first_step;
    }
    blank_.steps.insert(blank_.steps.end(), steps.begin(), steps.end());
    return blank_.steps.size() - steps.size();
  }

  // Returns the inputs, followed by the results.
  std::vector<at::Tensor> launch(const py::args& inputs, uint8_t* failures, int stride) const {
    std::vector<at::Tensor> tensors;
    tensors.reserve(inputs.size() + results_.size());
    for (const py::handle input : inputs) {
      TORCH_CHECK_TYPE(THPVariable_Check(input.ptr()), "a derivation takes tensors");
      tensors.push_back(THPVariable_Unpack(input.ptr()));
    }
    const size_t input_count = tensors.size();
    const py::gil_scoped_release released;
    append_results(tensors);
    DerivationPlan plan = blank_;
    plan.failures = failures, plan.failure_stride = stride;
    plan.operands.reserve(operands_.size());
    for (const DerivationJob& job : plan.jobs) {
      const auto tensor_at = [&](int i) -> const at::Tensor& {
        const int operand = operands_[job.first_operand + i];
        return tensors.at(operand >= 0 ? operand : input_count + ~operand);
      };
      for (int i = 0; i < job.operands; ++i) {
        const at::Tensor& tensor = tensor_at(i);
        const bool is_weight = job.columns > 0 && i < 2;
        const int64_t step =
            is_weight ? row_step(tensor, tensor_at(1), job) : vector_step(tensor, job);
        plan.operands.push_back(operand_of(tensor, step));
      }
    }
    device_.is_cpu() ? cpu::run(plan) : cuda::run(plan, device_);
    return tensors;
  }

  // They share one allocation.
  void append_results(std::vector<at::Tensor>& tensors) const {
    const at::Tensor memory = device_.is_cpu() ? at::detail::empty_cpu({bytes_}, at::kByte)
                                               : cuda::allocate({bytes_}, {1}, at::kByte, device_);
    for (const auto& [sizes, strides, dtype, offset] : results_) {
      const at::Tensor& result = tensors.emplace_back(at::detail::make_tensor<c10::TensorImpl>(
          c10::Storage(memory.storage()), memory.key_set(), c10::scalarTypeToTypeMeta(dtype)));
      result.unsafeGetTensorImpl()->set_sizes_and_strides(
          at::IntArrayRef(sizes), at::IntArrayRef(strides), offset / c10::elementSize(dtype));
    }
  }

  DerivationOperand operand_of(const at::Tensor& tensor, int64_t step) const {
    const int64_t stride = step * tensor.element_size();
    TORCH_CHECK(tensor.device() == device_ && tensor.is_floating_point() && !tensor.is_neg() &&
                    kernel_dtype(tensor.scalar_type()) && stride <= INT32_MAX,
                "a derivation cannot read this weight");
    const Operand operand = operand_at(tensor);
    return {operand.data, static_cast<int32_t>(stride), operand.dtype};
  }

  static int64_t vector_step(const at::Tensor& vector, const DerivationJob& job) {
    if (vector.numel() == 1) return 0;
    const at::IntArrayRef sizes = vector.sizes();
    const auto along = std::find(sizes.begin(), sizes.end(), job.length);
    TORCH_CHECK(vector.numel() == job.length && along != sizes.end(),
                "a derivation needs a vector of ", job.length, ", but got ", sizes);
    return vector.stride(along - sizes.begin());
  }

  static int64_t row_step(const at::Tensor& weight, const at::Tensor& folded,
                          const DerivationJob& job) {
    bool lies_alike = weight.sizes() == folded.sizes();
    if (job.taps > 1) lies_alike &= weight.is_same(folded) || weight.is_contiguous();
    for (int64_t d = 0; lies_alike && job.taps == 1 && d < weight.dim(); ++d)
      lies_alike = weight.size(d) == 1 || weight.stride(d) == folded.stride(d);
    TORCH_CHECK(lies_alike, "a derivation got a weight in another layout");
    return job.columns;
  }

  DerivationPlan blank_ = {};  // without operands
  std::vector<int> operands_;
  std::vector<Result> results_;
  int64_t bytes_ = 0;
  at::Device device_;
  uint8_t* alarm_ = nullptr;
};

}  // namespace

void define_derivation(py::module_& module) {
  module.attr("MOST_DERIVATION_STEPS") = kMostDerivationSteps;
  py::class_<Derivation>(module, "Derivation", py::module_local())
      .def(py::init<at::Device>())
      .def_readonly("sources", &Derivation::sources)
      .def("add_job", &Derivation::add_job)
      .def("run", &Derivation::run)
      .def("has_alarm", &Derivation::has_alarm)
      .def("find_failures", &Derivation::find_failures);
}

}  // namespace ne::python
