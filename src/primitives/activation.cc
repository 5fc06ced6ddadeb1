#include "primitives/activation.h"

#include <cstddef>

#include "core/check.h"

namespace infini::ops {
namespace {

struct NamedGate {
  std::string_view name;
  Gate defaults;
  std::size_t min_parameters = 0;
  std::size_t max_parameters = 0;
};

constexpr NamedGate kGates[] = {
    {.name = "silu", .defaults = {.activation = Activation::kSilu}},
    {.name = "gelu", .defaults = {.activation = Activation::kGelu}},
    {.name = "gelu_tanh", .defaults = {.activation = Activation::kGeluTanh}},
    {.name = "silu_clamp",
     .defaults = {.activation = Activation::kSiluClamp},
     .min_parameters = 1,
     .max_parameters = 3},
    {.name = "swigluoai",
     .defaults = {.activation = Activation::kSiluClamp,
                  .is_interleaved = true,
                  .limit = 7,
                  .alpha = 1.702F,
                  .beta = 1},
     .max_parameters = 3},
};

constexpr float Gate::*kParameters[] = {&Gate::limit, &Gate::alpha, &Gate::beta};

Gate WithParameters(const NamedGate& named, Span<Scalar> parameters) {
  Require(parameters.size() >= named.min_parameters && parameters.size() <= named.max_parameters,
          "activation_params must have ", named.min_parameters, " to ", named.max_parameters,
          " values for \"", named.name, "\", got ", parameters);
  Gate gate = named.defaults;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    gate.*kParameters[i] = static_cast<float>(parameters[i].real);
  }
  Require(gate.limit >= 0 && std::isfinite(gate.alpha) && std::isfinite(gate.beta),
          "activation_params must be a limit of at least 0, and a finite alpha and beta, got ",
          parameters);
  return gate;
}

}  // namespace

Gate GateNamed(std::string_view activation, Span<Scalar> parameters) {
  for (const NamedGate& named : kGates) {
    if (named.name == activation) return WithParameters(named, parameters);
  }
  Fail(Error::Kind::kArgument,
       R"(activation must be "silu", "gelu", "gelu_tanh", "silu_clamp" or "swigluoai", got ")",
       activation, "\"");
}

Activation GeluNamed(std::string_view approximate) {
  Require(approximate == "none" || approximate == "tanh",
          "approximate must be 'none' or 'tanh', got '", approximate, "'");
  return approximate == "tanh" ? Activation::kGeluTanh : Activation::kGelu;
}

void FailOnUnhandled(Activation activation) {
  Fail(Error::Kind::kUnsupported, "there is no implementation for activation number ",
       static_cast<int>(activation));
}

}  // namespace infini::ops
