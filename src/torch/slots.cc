#include "torch/slots.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>
#include <string>

#include "core/dispatch.h"

namespace infini::ops::torch_backend {

bool HasTorchKernel(const char* name, Device::Type platform) {
  const auto op = c10::Dispatcher::singleton().findSchema({name, ""});
  if (!op) return false;
  const c10::DispatchKey key = c10::computeDispatchKey({}, c10::kStrided, ToAten(Device(platform)));
  // Not the computed kernel, which may be a back end's fallback for operators that it lacks.
  return op->hasKernelForDispatchKey(key) ||
         op->hasKernelForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd) ||
         op->hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd);
}

bool AddOverload(std::string_view schema_text, std::size_t slot,
                 const Overload* overload) noexcept {
  std::string text(schema_text);
  std::ranges::replace(text, '\n', ' ');
  const auto both_spaces = [](char a, char b) { return a == ' ' && b == ' '; };
  text.erase(std::unique(text.begin(), text.end(), both_spaces), text.end());
  const Schema schema(text);

  const auto call = [](const void* data, const Context& context, const Arguments& arguments) {
    CallTorch(context, [&] { static_cast<const Overload*>(data)->Call(context, arguments); });
  };
  const auto is_available = [](const void* data, Device::Type platform) {
    return std::ranges::count(Platforms(), platform) > 0 &&
           static_cast<const Overload*>(data)->IsAvailable(platform);
  };
  // Shortest first, so that a call means the signature from which it leaves the least out.
  detail::FindOperator(schema.name)
      .plugin_signatures.Insert({schema, slot, call, is_available, overload},
                                [&](const PluginSignature& other) {
                                  return schema.parameters.size() < other.schema.parameters.size();
                                });
  return true;
}

}  // namespace infini::ops::torch_backend
