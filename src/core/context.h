#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "infini/ops/device.h"
#include "infini/ops/handle.h"

namespace infini::ops {

// What a kernel needs from the hardware, ascending within the CPU's and within a GPU's levels.
// `kBaseline` also marks a kernel that needs nothing special, on any platform.
enum class Level : std::int8_t {
  kBaseline,
  kAvx2,
  kAvxVnni,  // The only one that a CPU with a higher level of its architecture may lack.
  kAvx512Vnni,
  kAvx512,
  kAmx,
  kI8mm,  // Arm's.
  kPortable,
  kSm80,
  kSm90,
};

inline constexpr std::size_t kNativeSlot = 0;

// Everything about a call but its arguments. The call's device is already the current one.
struct Context {
  const char* op;  // The operator that the user called; the text lives for ever.
  Device device;
  Level level;  // The highest that may be used.
  Handle handle;
  std::optional<std::size_t> slot;
  bool check_only;  // Checks run and kernels do not.
};

}  // namespace infini::ops
