#pragma once

// Adding implementations to the dispatch table while the backend loads.

#include <cstddef>
#include <string_view>

#include "core/arguments.h"
#include "core/kernel.h"
#include "core/torch_plugin.h"
#include "torch/call.h"

namespace infini::ops::torch_backend {

inline constexpr std::size_t kHandWrittenSlot = 1;
inline constexpr std::size_t kHandWrittenGemmSlot = 2;
inline constexpr std::size_t kAtenSlot = 8;

inline bool Everywhere(Device::Type /*platform*/) { return true; }

// Whether torch's dispatcher now has a kernel for the platform under `name`, such as `_C::f`.
bool HasTorchKernel(const char* name, Device::Type platform);

template <typename Op, auto kKernel>
bool InTorch(const Context& context, const typename Op::Args& args) {
  bool accepted = false;
  CallTorch(context, [&] { accepted = kKernel(context, args); });
  return accepted;
}

// Adds a kernel to a native operator. It runs after the operator's checks, inside `CallTorch`,
// and may decline. Gives true, to initialize a constant with.
template <typename Op, auto kKernel, auto kIsAvailable = Everywhere>
bool AddKernel(std::size_t slot, std::string_view name, Features supported,
               int priority = 0) noexcept {
  const auto on_cpu = +[] { return kIsAvailable(Device::Type::kCpu); };
  const auto on_accelerator = +[] { return kIsAvailable(Platforms()[1]); };
  for (const Device::Type platform : Platforms()) {
    RegisterKernel(MakeKernel<Op, InTorch<Op, kKernel>>(
        name, platform, Level::kBaseline, supported, priority, slot,
        platform == Device::Type::kCpu ? on_cpu : on_accelerator));
  }
  return true;
}

// Serves a signature that no public header declares. It runs inside `CallTorch`.
class Overload {
 public:
  virtual ~Overload() = default;
  virtual void Call(const Context& context, const Arguments& arguments) const = 0;
  virtual bool IsAvailable(Device::Type /*platform*/) const { return true; }
};

// `overload` must live for ever. The generator finds the schemas written `R"schema(...)schema"`,
// and declares their operators in C++ and Python. Gives true, to initialize a constant with.
bool AddOverload(std::string_view schema, std::size_t slot, const Overload* overload) noexcept;

}  // namespace infini::ops::torch_backend
