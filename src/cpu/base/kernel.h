#pragma once

// What a file that is compiled once per CPU level needs.
//
// Such a file must run no code while the library loads, since that code may hold instructions
// which this CPU lacks. So its kernels are constant data in a section that `platform.cc` reads.

#include "core/check.h"
#include "core/float_formats.h"
#include "core/kernel.h"
#include "core/strided.h"
#include "core/views.h"

namespace infini::ops::cpu {

namespace baseline {
inline constexpr Level kLevel = Level::kBaseline;
}
namespace avx2 {
inline constexpr Level kLevel = Level::kAvx2;
}
namespace avx_vnni {
inline constexpr Level kLevel = Level::kAvxVnni;
}
namespace avx512_vnni {
inline constexpr Level kLevel = Level::kAvx512Vnni;
}
namespace avx512 {
inline constexpr Level kLevel = Level::kAvx512;
}
namespace amx {
inline constexpr Level kLevel = Level::kAmx;
}
namespace i8mm {
inline constexpr Level kLevel = Level::kI8mm;
}

bool HasAvxVnni();

// Of the processors with AVX-512, AMD's read memory fastest in fewer streams than Intel's.
bool PrefersFewStreams();

// Ice Lake and Zen 4 have AVX-512 but not AVX-VNNI, so being below the active level is not enough.
constexpr Kernel WhereItRuns(Kernel kernel) {
  if (kernel.level == Level::kAvxVnni) kernel.is_available = HasAvxVnni;
  return kernel;
}

}  // namespace infini::ops::cpu

// Registers `bool Function(const Context&, const Op::Args&)` at the level of the enclosing
// namespace, with the `Features` that it supports and an optional priority.
#define INFINI_OPS_CPU_KERNEL(Op, Function, ...) \
  INFINI_OPS_CPU_KERNEL_(INFINI_OPS_UNIQUE(kKernel), Op, Function, __VA_ARGS__)

#define INFINI_OPS_CPU_KERNEL_(name, Op, Function, ...)                                          \
  static constexpr Kernel name =                                                                 \
      WhereItRuns(MakeKernel<Op, Function>(#Function, Device::Type::kCpu, kLevel, __VA_ARGS__)); \
  [[gnu::used, gnu::retain,                                                                      \
    gnu::section("infini_ops_cpu_kernels")]] static constinit const Kernel*                      \
  INFINI_OPS_PASTE(name, Entry) = &name
