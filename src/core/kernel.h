#pragma once

// The dispatch table: (operator, platform, slot) to kernels. An "operator" here is any type with
// `Args`: a public one, or an internal primitive with a `kName` that several of them lower to.

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <type_traits>

#include "core/context.h"
#include "core/features.h"
#include "infini/ops/operator.h"

namespace infini::ops {

struct Kernel {
  std::string_view op;
  std::string_view name;
  bool (*run)(const Context& context, const void* args);  // False declines, having done nothing.
  Features (*features_of)(const void* args);
  Device::Type platform;
  Level level;
  Features supported;
  // Within a slot, kernels are tried by falling level, then falling priority. No two may tie.
  int priority = 0;
  std::size_t slot = kNativeSlot;
  bool (*is_available)() = nullptr;  // For a kernel that depends on an optional library.
};

template <typename Op, auto kFunction>
constexpr Kernel MakeKernel(std::string_view name, Device::Type platform, Level level,
                            Features supported, int priority = 0, std::size_t slot = kNativeSlot,
                            bool (*is_available)() = nullptr) {
  const auto run = [](const Context& context, const void* args) -> bool {
    return kFunction(context, *static_cast<const typename Op::Args*>(args));
  };
  const auto features_of = [](const void* args) -> Features {
    return FeaturesOf(*static_cast<const typename Op::Args*>(args));
  };
  return {detail::NameOf<Op>::kValue,
          name,
          run,
          features_of,
          platform,
          level,
          supported,
          priority,
          slot,
          is_available};
}

// Gives true, to initialize a constant with.
bool RegisterKernel(const Kernel& kernel) noexcept;

class KernelTable;
KernelTable& KernelTableOf(std::string_view op);
void RunKernel(const KernelTable& table, const Context& context, const void* args);

template <typename Op, typename = void>
inline constexpr bool kHasCheck = false;
template <typename Op>
inline constexpr bool kHasCheck<Op, std::void_t<decltype(&Op::Check)>> = true;

// Runs `Op::Check`, if there is one, and then the first kernel that supports the call and accepts
// it.
template <typename Op>
void Run(const Context& context, const typename Op::Args& args) {
  static const KernelTable& table = KernelTableOf(detail::NameOf<Op>::kValue);
  if constexpr (kHasCheck<Op>) Op::Check(args);
  if (!context.check_only) RunKernel(table, context, &args);
}

// For a call that writes before it runs `Op`: fails now if the handle's workspace is too small for
// that. The GPU kernels take their scratch memory and launch nothing.
template <typename Op>
void Rehearse(Context context, const typename Op::Args& args) {
  if (context.handle.workspace() == nullptr || context.check_only) return;
  context.check_only = true;
  if (context.level >= Level::kPortable) RunKernel(KernelTableOf(Op::kName), context, &args);
}

}  // namespace infini::ops

#define INFINI_OPS_PASTE_(a, b) a##b
#define INFINI_OPS_PASTE(a, b) INFINI_OPS_PASTE_(a, b)
#define INFINI_OPS_UNIQUE(prefix) INFINI_OPS_PASTE(prefix, __COUNTER__)
