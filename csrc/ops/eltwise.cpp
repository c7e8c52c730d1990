// Defines the op eltwise, which combines tensors and numbers with a named operation such as "sum".
#include <cmath>

#include "dispatch/registration.h"
#include "expression/eltwise_table.h"
#include "expression/terms.h"

namespace ne {
namespace {

using Group = EltwiseRow::Group;

// Merges tensors and numbers into one list of terms: numbers[i] goes to positions[i], and the
// tensors fill the other places.
void read_inputs(Expression& e, at::TensorList tensors, c10::ArrayRef<at::Scalar> numbers,
                 at::IntArrayRef positions) {
  read_terms(e, {tensors});
  TORCH_CHECK_VALUE(numbers.size() == positions.size(), "eltwise: got ", numbers.size(),
                    " numbers, but ", positions.size(), " number_positions");
  for (size_t i = 0; i < numbers.size(); ++i) {
    const int64_t first_free = i == 0 ? 0 : positions[i - 1] + 1;
    TORCH_CHECK_VALUE(positions[i] >= first_free && positions[i] <= int64_t(e.terms.size()),
                      "eltwise: number_positions must rise and lie among the inputs, but are ",
                      positions);
    TORCH_CHECK_TYPE(!numbers[i].isComplex(), "eltwise: inputs[", positions[i], "] is complex");
    e.terms.insert(e.terms.begin() + positions[i], Term{{{}, numbers[i]}});
  }
}

bool is_bool(const Value& value) {
  return value.tensor.defined() ? value.tensor.scalar_type() == at::kBool
                                : value.number.isBoolean();
}

void check_integer_call(const Expression& e, const EltwiseRow& row) {
  const bool has_bool_form = row.group != Group::kArithmetic
                                 ? row.name != "shift_left" && row.name != "shift_right"
                                 : row.inputs == EltwiseRow::kAnyNumber && row.name != "sub";
  TORCH_CHECK_TYPE(e.promoted != at::kBool || has_bool_form, "eltwise: op '", row.name,
                   "' is not defined for bool inputs");
  bool whole = !e.coeffs.defined() || (!e.coeffs.is_floating_point() && e.promoted != at::kBool);
  for (const Term& term : e.terms) {
    whole &= std::trunc(term.coeff) == term.coeff && std::abs(term.coeff) < 0x1p53;
    whole &= e.promoted != at::kBool || term.coeff == 1;
  }
  TORCH_CHECK_TYPE(whole, "eltwise: the result has type ", e.promoted,
                   ", which cannot hold these coeffs; make an input floating-point");
}

// PyTorch's arithmetic wraps a number around to fit an integer type. Max, min, prelu and the
// logical ops would then choose wrongly, so they refuse such a number, as torch.clamp does.
void check_numbers_fit(const Expression& e, const EltwiseRow& row) {
  const bool chooses = row.fold == Fold::kMax || row.fold == Fold::kMin ||
                       row.fold == Fold::kPrelu || row.group == Group::kLogical;
  if (!chooses || !at::isIntegralType(e.promoted, /*includeBool=*/false)) return;
  const int bits = 8 * static_cast<int>(at::elementSize(e.promoted));
  const double lowest = at::isSignedType(e.promoted) ? -std::ldexp(1.0, bits - 1) : 0;
  for (size_t t = 0; t < e.terms.size(); ++t) {
    const Value& x = e.terms[t].x;
    if (x.tensor.defined() || x.number.isSymbolic() || bits == 64) continue;
    const double number = x.number.toDouble();
    TORCH_CHECK_VALUE(lowest <= number && number < lowest + std::ldexp(1.0, bits),
                      "eltwise: ", e.name_of(t), " is ", x.number, ", which type ", e.promoted,
                      " cannot hold; convert a tensor to a wider type");
  }
}

void describe_aten_call(Expression& e, const EltwiseRow& row) {
  e.in_aten = &row;
  TORCH_CHECK_TYPE(row.group != Group::kBitwise || !at::isFloatingType(e.promoted), "eltwise: op '",
                   row.name, "' needs integer inputs, but together they are ", e.promoted);
  TORCH_CHECK_TYPE(row.group != Group::kWhere || is_bool(e.terms[0].x),
                   "eltwise: the condition of op 'where', inputs[0], must be bool");
  check_integer_call(e, row);
  check_numbers_fit(e, row);
}

void describe_kernel_call(Expression& e, const EltwiseRow& row) {
  e.fold = *row.fold;
  if (row.name == "mean") e.post_scale = 1.0 / e.terms.size();
  if (row.name == "sub") {
    for (size_t t = 1; t < e.terms.size(); ++t) e.terms[t].coeff = -1;
  }
  // A number as exponent becomes the power activation, which, like torch.pow, has cheap forms for
  // common exponents.
  if (e.fold == Fold::kPow && !e.terms[1].x.tensor.defined()) {
    e.activation = {ActivationKind::kPower, {e.terms[1].x.number.toDouble(), 1, -0.0}};
    e.terms.pop_back();
    e.fold = Fold::kSum;
  }
}

Expression describe_eltwise(at::TensorList inputs, std::string_view op, Numbers coeffs,
                            const OptionalTensor& coeff_tensor,
                            std::optional<c10::ArrayRef<at::Scalar>> numbers,
                            at::IntArrayRef positions) {
  const EltwiseRow& row = find_eltwise_op(op);
  Expression e("eltwise");
  read_inputs(e, inputs, numbers.value_or(c10::ArrayRef<at::Scalar>()), positions);
  TORCH_CHECK_VALUE(row.inputs == EltwiseRow::kAnyNumber || row.inputs == e.terms.size(),
                    "eltwise: op '", row.name, "' takes ", row.inputs, " inputs, but got ",
                    e.terms.size());
  TORCH_CHECK_VALUE(row.name == "sum" || (coeffs.empty() && !coeff_tensor),
                    "eltwise: coeffs goes with op 'sum' alone, but op is '", row.name, "'");
  read_coeffs(e, coeffs, coeff_tensor);

  e.promote();
  if (!at::isFloatingType(e.promoted) && (row.name == "mean" || row.name == "div")) {
    e.dtype = e.promoted = at::kFloat;
  }
  if (row.group == Group::kComparison || row.group == Group::kLogical) e.dtype = at::kBool;
  const bool has_kernel = row.fold && at::isFloatingType(e.promoted);
  has_kernel ? describe_kernel_call(e, row) : describe_aten_call(e, row);
  return e;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_naryeltwise, m) {
  Family<describe_eltwise>::define(m, "eltwise",
                                   "Tensor[] inputs, str op='sum', float[] coeffs=[], "
                                   "Tensor? coeff_tensor=None, *, Scalar[]? numbers=None, "
                                   "int[] number_positions=[]");
}

}  // namespace ne
