// Defines the op shortcut, Darknet's residual sum, whose inputs may differ in their channel counts.
#include "dispatch/registration.h"
#include "expression/activations.h"
#include "expression/terms.h"

namespace ne {
namespace {

struct ChannelsRow {
  std::string_view name, alias;
  Channels channels;
};

constexpr ChannelsRow kChannels[] = {{"first", "", Channels::kFirst}, {"max", "", Channels::kMax}};

Expression describe_shortcut(at::TensorList inputs, Numbers coeffs,
                             const OptionalTensor& coeff_tensor, std::string_view channels,
                             std::string_view activation, Numbers parameters, int64_t dim,
                             std::string_view roles, Numbers term_numbers,
                             std::string_view term_activations, Numbers term_parameters) {
  Expression e("shortcut");
  read_terms(e, {inputs, roles, term_numbers, term_activations, term_parameters});
  read_coeffs(e, coeffs, coeff_tensor);
  e.channels = find_by_name(kChannels, channels, e.op, "channels").channels;
  e.activation = parse_activation(e.op, activation, parameters);
  e.dim = dim;
  e.promote_to_floating_point();
  return e;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_naryeltwise, m) {
  Family<describe_shortcut>::define(
      m, "shortcut",
      c10::str("Tensor[] inputs, float[] coeffs=[], Tensor? coeff_tensor=None, "
               "str channels='first', str activation='identity', float[] parameters=[], "
               "int dim=1, *, ",
               kFlatTermsSchema));
}

}  // namespace ne
