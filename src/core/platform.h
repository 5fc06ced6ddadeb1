#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/context.h"
#include "infini/ops/value.h"

namespace infini::ops {

inline constexpr std::size_t kPlatformCount = 8;

// A point in a stream's queue of work.
class StreamMark {
 public:
  virtual ~StreamMark() = default;

  // Whether the work before it has ended. It never waits.
  virtual bool IsReached() const = 0;
};

// What the dispatcher needs from a kind of device. Each one that is built registers itself.
class Platform {
 public:
  virtual ~Platform() = default;

  // Zero, not an error, when the driver is missing.
  virtual int DeviceCount() const = 0;
  virtual std::string Describe(int index) const = 0;

  // The levels that this device can run, ascending.
  virtual Span<Level> Levels(int index) const = 0;

  // Makes `index` the thread's current device and gives the one that was.
  virtual int ExchangeDevice(int index) const = 0;

  // See `infini::ops::CheckErrors`. The device is current.
  virtual void CheckErrors(int index, void* stream) const = 0;

  // The `BadIndexRecord` that `CheckErrors` reads; null on the CPU, which raises at once.
  virtual void* BadIndexRecordOf(int /*index*/) const { return nullptr; }

  // See `MarkStream`. The device is current.
  virtual std::unique_ptr<StreamMark> Mark(void* /*stream*/) const { return nullptr; }
};

// Gives true, to initialize a constant with. `platform` must live for ever.
bool RegisterPlatform(Device::Type type, const Platform* platform) noexcept;

// Null if it is not in this build.
const Platform* FindPlatform(Device::Type type);
bool HasDevice(Device::Type type);
// Fails unless this build and this machine have the device.
const Platform& PlatformOf(Device device);

std::string_view PlatformName(Device::Type type);
// Also takes PyTorch's names: `cuda`, `mlu`, `npu` and `musa`.
Device::Type PlatformNamed(std::string_view name);
// The platform in this build that PyTorch and DLPack call CUDA.
Device::Type CudaLikePlatform();

std::string_view LevelName(Level level);

// The device's highest level, unless `INFINI_OPS_CPU_ISA` or `INFINI_OPS_GPU_LEVEL` names another.
Level ActiveLevel(const Platform& platform, Device device);
inline Level ActiveLevel(Device device) { return ActiveLevel(PlatformOf(device), device); }
// Overrides those variables, so that one test process covers every level.
void ForceLevel(Device device, std::optional<std::string_view> name);

// In blocks. Every GPU can launch as many.
inline constexpr std::int64_t kLargestGrid = 1 << 20;
// The most blocks that a GPU kernel starts before it loops over its work instead.
std::int64_t GridLimit();
// Lowers it for tests, whose cases are otherwise too small to go round those loops twice.
void SetGridLimit(std::int64_t blocks);

class DeviceGuard {
 public:
  explicit DeviceGuard(Device device);
  ~DeviceGuard();
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

  const Platform& platform() const { return platform_; }

 private:
  const Platform& platform_;
  int index_;
  int previous_;
};

// The end of the work that is queued on `stream`. Null if there is none, if the stream is being
// captured, or if the platform cannot tell.
std::unique_ptr<StreamMark> MarkStream(Device device, void* stream);

// `clear` runs on every `clear_cache()`. Gives true, to initialize a constant with.
bool RegisterCache(void (*clear)()) noexcept;

// A vendor's library that kernels load on first use, and can do without.
struct OptionalLibrary {
  std::string_view name;
  std::string (*describe)();  // Loads it, and says where it is or that it is missing.
};

// Gives true, to initialize a constant with.
bool RegisterLibrary(const OptionalLibrary& library) noexcept;
std::vector<OptionalLibrary> OptionalLibraries();

}  // namespace infini::ops
