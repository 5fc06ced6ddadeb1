#include "core/kernel_table.h"

#include <tuple>
#include <utility>

#include "core/check.h"
#include "core/float_formats.h"
#include "core/named_registry.h"
#include "core/torch_plugin.h"
#include "core/trace.h"

namespace infini::ops {
namespace {

bool IsAvailable(const Kernel& kernel) {
  return kernel.is_available == nullptr || kernel.is_available();
}

}  // namespace

void KernelTable::Add(const Kernel& kernel) {
  kernels_[static_cast<std::size_t>(kernel.platform)].Insert(kernel, [&](const Kernel& other) {
    return std::tie(kernel.slot, other.level, other.priority) <
           std::tie(other.slot, kernel.level, kernel.priority);
  });
}

void KernelTable::SetLowering(Lowering lower, std::vector<Target> targets) {
  lower_ = lower;
  targets_ = std::move(targets);
}

bool KernelTable::CanLower(Device::Type platform) const {
  for (const auto& [table, used] : targets_) {
    if (!table->HasNative(platform, used)) return false;
  }
  return lower_ != nullptr;
}

bool KernelTable::HasNative(Device::Type platform, const Features& used) const {
  for (const Kernel& kernel : kernels(platform)) {
    if (kernel.slot == kNativeSlot && kernel.supported.Covers(used)) return true;
  }
  return CanLower(platform);
}

SlotSet KernelTable::Slots(Device::Type platform, const Features& used) const {
  SlotSet slots = HasNative(platform, used) ? SlotBit(kNativeSlot) : 0;
  for (const Kernel& kernel : kernels(platform)) {
    if (kernel.slot != kNativeSlot && kernel.supported.Covers(used) && IsAvailable(kernel)) {
      slots |= SlotBit(kernel.slot);
    }
  }
  return slots;
}

bool KernelTable::TryKernels(const Context& context, const void* args, SlotSet slots) const {
  std::optional<Features> used;
  for (const Kernel& kernel : kernels(context.device.type())) {
    if ((slots & SlotBit(kernel.slot)) == 0 || kernel.level > context.level) continue;
    if (!used) used = kernel.features_of(args);
    if (kernel.supported.Covers(*used) && IsAvailable(kernel) && kernel.run(context, args)) {
      if (!context.check_only) TraceKernel(kernel.slot, kernel.level, kernel.name);
      return true;
    }
  }
  return false;
}

void KernelTable::Run(const Context& context, const void* args) const {
  constexpr SlotSet kNative = SlotBit(kNativeSlot);
  const SlotSet wanted = context.slot ? SlotBit(*context.slot) : ~SlotSet{0};
  if ((wanted & kNative) != 0) {
    if (TryKernels(context, args, kNative)) return;
    if (CanLower(context.device.type())) return lower_(context, args);
  }
  std::string remedy;
  if (wanted != kNative) {
    remedy = LoadTorchPlugin();
    if (TryKernels(context, args, wanted & ~kNative)) return;
  }
  FailUnsupported(context.slot, context.device, remedy);
}

void FailUnsupported(std::optional<std::size_t> slot, std::optional<Device> device,
                     std::string_view remedy) {
  Fail(Error::Kind::kUnsupported, "there is no implementation",
       slot ? Join({" in slot ", *slot}) : "",
       device ? Join({" for these arguments on ", *device}) : "", remedy.empty() ? "" : "; ",
       remedy);
}

void FailOnUnhandled(DataType dtype) {
  Fail(Error::Kind::kUnsupported, "there is no implementation for ", dtype);
}

KernelTable& KernelTableOf(std::string_view op) {
  return NamedRegistry<KernelTable>::Instance().FindOrMake(op);
}

bool RegisterKernel(const Kernel& kernel) noexcept {
  KernelTableOf(kernel.op).Add(kernel);
  return true;
}

std::vector<Kernel> RegisteredKernels() {
  std::vector<Kernel> all;
  for (const KernelTable* table : NamedRegistry<KernelTable>::Instance().All()) {
    for (std::size_t platform = 0; platform < kPlatformCount; ++platform) {
      for (const Kernel& kernel : table->kernels(static_cast<Device::Type>(platform))) {
        all.push_back(kernel);
      }
    }
  }
  return all;
}

void RunKernel(const KernelTable& table, const Context& context, const void* args) {
  table.Run(context, args);
}

}  // namespace infini::ops
