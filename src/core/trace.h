#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "core/context.h"

namespace infini::ops {

// Notes that a kernel ran on this thread, if a `KernelLog` is listening.
void TraceKernel(std::size_t slot, Level level, std::string_view name);

// Collects the kernels that run on this thread during its life, as `avx2/Name` or `slot8/name`.
class KernelLog {
 public:
  KernelLog();
  ~KernelLog();
  KernelLog(const KernelLog&) = delete;
  KernelLog& operator=(const KernelLog&) = delete;

  const std::vector<std::string>& kernels() const { return kernels_; }

 private:
  friend void TraceKernel(std::size_t slot, Level level, std::string_view name);

  KernelLog* outer_;
  std::vector<std::string> kernels_;
};

// Whether `INFINI_OPS_TRACE_CALLS` is set to anything but 0.
bool TracesCalls();

class Arguments;
void PrintCall(const Context& context, const Arguments& arguments, const KernelLog& log);

}  // namespace infini::ops
