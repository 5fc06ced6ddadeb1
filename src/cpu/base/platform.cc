// Finds out what this CPU can run, and registers the kernels of every level.

#include "core/platform.h"

#include <fstream>
#include <string>

#include "core/kernel.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

// The linker brackets the section that `INFINI_OPS_CPU_KERNEL` fills.
extern "C" {
[[gnu::weak, gnu::visibility("hidden")]] extern const infini::ops::Kernel* const
    kCpuKernelsBegin[] asm("__start_infini_ops_cpu_kernels");
[[gnu::weak, gnu::visibility("hidden")]] extern const infini::ops::Kernel* const
    kCpuKernelsEnd[] asm("__stop_infini_ops_cpu_kernels");
}

namespace infini::ops::cpu {
namespace {

constexpr Level kLevels[] = {Level::kBaseline, Level::kAvx2, Level::kAvx512, Level::kAmx};

#ifdef __x86_64__

struct CpuId {
  explicit CpuId(unsigned leaf) { __get_cpuid_count(leaf, 0, &eax, &ebx, &ecx, &edx); }

  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
};

bool HasAmx() {
  constexpr unsigned kBf16TileAndInt8 = 1U << 22 | 1U << 24 | 1U << 25;
  // Linux saves the tile registers only for a process that has asked for them.
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  return (CpuId(7).edx & kBf16TileAndInt8) == kBf16TileAndInt8 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

// The features are those that `src/cpu/CMakeLists.txt` turns on for each level.
std::size_t CountLevels() {
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") ||
      (CpuId(1).ecx & bit_F16C) == 0) {
    return 1;
  }
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl") ||
      !__builtin_cpu_supports("avx512vnni") || !__builtin_cpu_supports("avx512bf16")) {
    return 2;
  }
  return HasAmx() ? 4 : 3;
}

#else

std::size_t CountLevels() { return 1; }

#endif

class CpuPlatform : public Platform {
 public:
  int DeviceCount() const override { return 1; }

  std::string Describe(int /*index*/) const override {
    std::ifstream info("/proc/cpuinfo");
    for (std::string line; std::getline(info, line);) {
      const std::size_t colon = line.find(": ");
      if (line.starts_with("model name") && colon != std::string::npos) {
        return line.substr(colon + 2);
      }
    }
    return "CPU";
  }

  Span<Level> Levels(int /*index*/) const override {
    static const std::size_t kCount = CountLevels();
    return {kLevels, kCount};
  }

  int ExchangeDevice(int index) const override { return index; }
  void CheckErrors(int /*index*/, void* /*stream*/) const override {}
};

bool Register() noexcept {
  for (const Kernel* const* kernel = kCpuKernelsBegin; kernel != kCpuKernelsEnd; ++kernel) {
    RegisterKernel(**kernel);
  }
  return RegisterPlatform(Device::Type::kCpu, new (std::nothrow) CpuPlatform);
}

[[maybe_unused]] const bool kRegistered = Register();

}  // namespace
}  // namespace infini::ops::cpu
