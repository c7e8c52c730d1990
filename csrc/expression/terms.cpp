#include "expression/terms.h"

#include "expression/activations.h"

namespace ne {
namespace {

constexpr size_t kNumbersPerTerm = 3;

void read_tensors(Expression& e, const FlatTerms& flat) {
  TORCH_CHECK_VALUE(!flat.inputs.empty(), e.op, ": inputs must hold at least one tensor");
  TORCH_CHECK_VALUE(flat.roles.empty() || flat.roles.size() == flat.inputs.size(), e.op,
                    ": roles has ", flat.roles.size(), " letters for ", flat.inputs.size(),
                    " inputs");
  for (size_t i = 0; i < flat.inputs.size(); ++i) {
    TORCH_CHECK_TYPE(flat.inputs[i].defined(), e.op, ": inputs[", i, "] is None");
    const char role = flat.roles.empty() ? 'x' : flat.roles[i];
    if (role == 'x') e.terms.emplace_back();
    TORCH_CHECK_VALUE(!e.terms.empty() && (role == 'x' || role == 's' || role == 'b'), e.op,
                      ": roles must start with x and hold only x, s and b, but is '", flat.roles,
                      "'");
    Term& term = e.terms.back();
    at::Tensor& arg = (role == 'x' ? term.x : role == 's' ? term.scale : term.bias).tensor;
    TORCH_CHECK_VALUE(!arg.defined(), e.op, ": roles '", flat.roles,
                      "' gives a term two scales or two biases");
    arg = flat.inputs[i];
  }
}

void read_numbers(Expression& e, c10::ArrayRef<double> numbers) {
  if (numbers.empty()) return;
  TORCH_CHECK_VALUE(numbers.size() == kNumbersPerTerm * e.terms.size(), e.op, ": term_numbers has ",
                    numbers.size(), " numbers, but ", e.terms.size(), " terms need ",
                    kNumbersPerTerm, " each");
  const double* next = numbers.begin();
  for (Term& term : e.terms) {
    term.scale.number = *next++;
    if (const double bias = *next++; bias != 0) term.bias.number = bias;
    term.coeff = *next++;
  }
}

void read_activations(Expression& e, std::string_view names, c10::ArrayRef<double> parameters) {
  if (names.empty() && parameters.empty()) return;
  const size_t count = std::count(names.begin(), names.end(), ',') + 1;
  TORCH_CHECK_VALUE(count == e.terms.size(), e.op, ": term_activations has ", count, " names for ",
                    e.terms.size(), " terms");
  for (Term& term : e.terms) {
    const std::string_view name = names.substr(0, names.find(','));
    names.remove_prefix(std::min(name.size() + 1, names.size()));
    const size_t taken = find_activation(e.op, name).parameters.size();
    TORCH_CHECK_VALUE(taken <= parameters.size(), e.op,
                      ": term_parameters lacks the parameters of '", name, "'");
    term.activation = parse_activation(e.op, name, parameters.slice(0, taken));
    parameters = parameters.slice(taken);
  }
  TORCH_CHECK_VALUE(parameters.empty(), e.op, ": term_parameters has ", parameters, " left over");
}

}  // namespace

void read_terms(Expression& expression, const FlatTerms& flat) {
  read_tensors(expression, flat);
  read_numbers(expression, flat.numbers);
  read_activations(expression, flat.activations, flat.parameters);
}

void read_coeffs(Expression& e, c10::ArrayRef<double> numbers,
                 const std::optional<at::Tensor>& tensor) {
  if (tensor) e.coeffs = *tensor;
  if (numbers.empty()) return;
  TORCH_CHECK_VALUE(numbers.size() == e.terms.size(), e.op, ": coeffs has ", numbers.size(),
                    " numbers for ", e.terms.size(), " inputs");
  for (size_t t = 0; t < numbers.size(); ++t) e.terms[t].coeff *= numbers[t];
}

}  // namespace ne
