#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "core/atomic_list.h"
#include "core/kernel.h"
#include "core/platform.h"

namespace infini::ops {

// Bit `i` stands for slot `i`.
using SlotSet = std::uint32_t;

inline constexpr SlotSet SlotBit(std::size_t slot) { return slot < 32 ? SlotSet{1} << slot : 0; }

// The kernels of one operator or primitive.
class KernelTable {
 public:
  using Lowering = void (*)(const Context& context, const void* args);

  struct Target {
    const KernelTable* table;
    Features used;
  };

  void Add(const Kernel& kernel);

  // `lower` is the last resort of the native slot, wherever all of `targets` are native.
  void SetLowering(Lowering lower, std::vector<Target> targets);

  const AtomicList<Kernel>& kernels(Device::Type platform) const {
    return kernels_[static_cast<std::size_t>(platform)];
  }

  bool HasNative(Device::Type platform, const Features& used = {}) const;
  SlotSet Slots(Device::Type platform, const Features& used = {}) const;

  void Run(const Context& context, const void* args) const;

 private:
  bool CanLower(Device::Type platform) const;
  bool TryKernels(const Context& context, const void* args, SlotSet slots) const;

  AtomicList<Kernel> kernels_[kPlatformCount];
  Lowering lower_ = nullptr;
  std::vector<Target> targets_;
};

// Every kernel of this build and of the plug-ins loaded, whether or not this machine can run it.
std::vector<Kernel> RegisteredKernels();

// Refuses a call that nothing serves. `device` is unknown if the arguments fit no schema.
[[noreturn]] void FailUnsupported(std::optional<std::size_t> slot, std::optional<Device> device,
                                  std::string_view remedy);

}  // namespace infini::ops
