#pragma once

#include <atomic>
#include <mutex>

#include "gpu/base/device.h"

namespace infini::ops::gpu {

// One value per device, made on first use. Nothing is destroyed, since the driver may be gone by
// the time that static objects are.
template <typename T>
class PerDevice {
 public:
  template <typename Make>
  T& Get(int index, Make make) {
    Slot& slot = slots_[index];
    if (T* value = slot.load(std::memory_order_acquire)) return *value;
    const std::lock_guard<std::mutex> lock(mutex_);
    if (slot.load() == nullptr) slot.store(new T(make()), std::memory_order_release);
    return *slot.load();
  }

  // Null if `Get` has not made it yet.
  T* Find(int index) const { return slots_[index].load(std::memory_order_acquire); }

 private:
  using Slot = std::atomic<T*>;

  Slot* const slots_ = new Slot[GpuRuntime::DeviceCount()]();
  std::mutex mutex_;
};

}  // namespace infini::ops::gpu
