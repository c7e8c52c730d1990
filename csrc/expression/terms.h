// Reads terms and coefficients from the flat lists that a schema can hold.
#pragma once

#include "expression/expression.h"

namespace ne {

// A schema cannot hold Term objects, so they arrive as parallel lists. Every list but `inputs` may
// be empty, which gives the defaults.
//
//   [Term(x, scale=s, bias=0.5, activation=LeakyReLU(0.1)), y]  is
//   inputs [x, s, y], roles "xsx", numbers [1, 0.5, 1,  1, 0, 1],
//   activations "leaky_relu,identity", parameters [0.1]
struct FlatTerms {
  at::TensorList inputs;
  std::string_view roles;            // x starts a term; s and b are that term's scale and bias
  c10::ArrayRef<double> numbers;     // each term's scale, bias and coeff; a tensor replaces one
  std::string_view activations;      // one name for each term, separated by commas
  c10::ArrayRef<double> parameters;  // all of those activations' parameters, in order
};

constexpr char kFlatTermsSchema[] =
    "str roles='', float[] term_numbers=[], str term_activations='', float[] term_parameters=[]";

void read_terms(Expression& expression, const FlatTerms& flat);

void read_coeffs(Expression& expression, c10::ArrayRef<double> numbers,
                 const std::optional<at::Tensor>& tensor);

}  // namespace ne
