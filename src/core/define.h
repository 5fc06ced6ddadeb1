#pragma once

// What a file in `src/ops/` needs. `INFINI_OPS_DEFINE(Op, Targets...)` makes `Op` callable, from
// whichever of these its declaration has:
//
//   kSchemas          One per overload. Others map onto the first by their parameters' names.
//   Args, Check       The first schema's parameters, and their rules. Kernels register on `Args`.
//   Lower             `void(const Context&, const Args&)`: the native slot's last resort, made of
//                     `Run<Target>` calls.
//   Forward           `void(const Context&, const Arguments&)`: takes every call, in place of the
//                     mapping by name. It ends in `Run<Op>`, or without `Args` in `Run<Target>`.
//   kHostParameters   Names of tensors that may be on the CPU whatever the call's device.
//   kWrittenOnlyWith  Pairs of names: the first is only read while the second is `None`.
//   IsDoubtful        `bool(const Arguments&)`, where types cannot tell two overloads apart:
//                     whether the call that fits this one looks meant for another.

#include <initializer_list>
#include <string_view>
#include <utility>

#include "core/arguments.h"
#include "core/check.h"
#include "core/kernel.h"

namespace infini::ops {

struct Definition {
  std::string_view name;
  Span<std::string_view> schemas;
  Span<std::string_view> host_parameters;
  Span<std::pair<std::string_view, std::string_view>> written_only_with;
  bool (*is_doubtful)(const Arguments& arguments) = nullptr;
  void (*call)(const Context& context, const Arguments& arguments) = nullptr;
  void (*lower)(const Context& context, const void* args) = nullptr;
  bool has_kernels = false;
};

// A target of which the operator always uses these features. A platform on which no kernel has them
// does not list the operator as native.
template <typename Target, auto... kFeatures>
struct Using {
  static constexpr std::string_view kName = detail::NameOf<Target>::kValue;
  static constexpr Features kUsed{kFeatures...};
};

struct NamedTarget {
  std::string_view name;
  Features used;
};

template <typename Target>
constexpr NamedTarget TargetOf() {
  NamedTarget target{detail::NameOf<Target>::kValue, {}};
  if constexpr (requires { Target::kUsed; }) target.used = Target::kUsed;
  return target;
}

void RegisterOperator(const Definition& definition, std::initializer_list<NamedTarget> targets);

template <typename Op, typename... Targets>
bool Define() noexcept {
  Definition definition;
  definition.name = detail::NameOf<Op>::kValue;
  definition.schemas = Op::kSchemas;
  definition.has_kernels = requires { typename Op::Args; };
  if constexpr (requires { Op::kHostParameters; }) definition.host_parameters = Op::kHostParameters;
  if constexpr (requires { Op::kWrittenOnlyWith; }) {
    definition.written_only_with = Op::kWrittenOnlyWith;
  }
  if constexpr (requires { &Op::IsDoubtful; }) definition.is_doubtful = Op::IsDoubtful;
  if constexpr (requires { &Op::Forward; }) {
    definition.call = Op::Forward;
  } else {
    definition.call = [](const Context& context, const Arguments& arguments) {
      Run<Op>(context, arguments.As<Op>());
    };
  }
  if constexpr (requires { &Op::Lower; }) {
    definition.lower = [](const Context& context, const void* args) {
      Op::Lower(context, *static_cast<const typename Op::Args*>(args));
    };
  }
  RegisterOperator(definition, {TargetOf<Targets>()...});
  return true;
}

}  // namespace infini::ops

#define INFINI_OPS_DEFINE(...) \
  [[maybe_unused]] static const bool INFINI_OPS_UNIQUE(kDefined) = Define<__VA_ARGS__>()
