// Finds out what this CPU can run, and registers the kernels of every level.

#include "core/platform.h"

#include <algorithm>
#include <fstream>
#include <string>
#include <vector>

#include "cpu/base/kernel.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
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

// Each `FindLevels` asks for the features that `src/cpu/CMakeLists.txt` turns on for each level.

#if defined(__x86_64__)

struct CpuId {
  explicit CpuId(unsigned leaf, unsigned subleaf = 0) {
    __get_cpuid_count(leaf, subleaf, &eax, &ebx, &ecx, &edx);
  }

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

std::vector<Level> FindLevels() {
  std::vector<Level> levels{Level::kBaseline};
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") ||
      (CpuId(1).ecx & bit_F16C) == 0) {
    return levels;
  }
  levels.push_back(Level::kAvx2);
  if ((CpuId(7, 1).eax & bit_AVXVNNI) != 0) levels.push_back(Level::kAvxVnni);
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl") ||
      !__builtin_cpu_supports("avx512vnni")) {
    return levels;
  }
  levels.push_back(Level::kAvx512Vnni);
  if (!__builtin_cpu_supports("avx512bf16")) return levels;
  levels.push_back(Level::kAvx512);
  if (HasAmx()) levels.push_back(Level::kAmx);
  return levels;
}

#elif defined(__aarch64__)

std::vector<Level> FindLevels() {
  const auto has = [](unsigned long word, unsigned long features) {
    return (getauxval(word) & features) == features;
  };
  if (has(AT_HWCAP, HWCAP_ASIMDDP | HWCAP_ASIMDHP) && has(AT_HWCAP2, HWCAP2_I8MM | HWCAP2_BF16)) {
    return {Level::kBaseline, Level::kI8mm};
  }
  return {Level::kBaseline};
}

#else

std::vector<Level> FindLevels() { return {Level::kBaseline}; }

#endif

// Never freed: calls may still run while the process exits.
const std::vector<Level>& LevelsOfThisCpu() {
  static const auto* const kLevels = new std::vector<Level>(FindLevels());
  return *kLevels;
}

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

  Span<Level> Levels(int /*index*/) const override { return LevelsOfThisCpu(); }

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

bool HasAvxVnni() { return std::ranges::count(LevelsOfThisCpu(), Level::kAvxVnni) != 0; }

bool PrefersFewStreams() {
#if defined(__x86_64__)
  return __builtin_cpu_is("amd") != 0;
#else
  return false;
#endif
}

}  // namespace infini::ops::cpu
