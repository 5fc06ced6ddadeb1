#include "core/trace.h"

#include <cstdio>
#include <cstdlib>

#include "core/arguments.h"
#include "core/check.h"
#include "core/platform.h"
#include "core/schema.h"

namespace infini::ops {
namespace {

thread_local KernelLog* innermost_log = nullptr;

}  // namespace

KernelLog::KernelLog() : outer_(innermost_log) { innermost_log = this; }
KernelLog::~KernelLog() { innermost_log = outer_; }

void TraceKernel(std::size_t slot, Level level, std::string_view name) {
  for (KernelLog* log = innermost_log; log != nullptr; log = log->outer_) {
    log->kernels_.push_back(slot == kNativeSlot ? Join({LevelName(level), "/", name})
                                                : Join({"slot", slot, "/", name}));
  }
}

bool TracesCalls() {
  static const bool kEnabled = [] {
    const char* setting = std::getenv("INFINI_OPS_TRACE_CALLS");
    return setting != nullptr && *setting != '\0' && std::string_view(setting) != "0";
  }();
  return kEnabled;
}

void PrintCall(const Context& context, const Arguments& arguments, const KernelLog& log) {
  std::string line = Join({"infini.ops: ", context.op, "("});
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    line += Join({i == 0 ? "" : ", ", arguments.schema().parameters[i].name, "=", arguments.at(i)});
  }
  line += Join({") on ", context.device, " ->"});
  for (const std::string& kernel : log.kernels()) line += " " + kernel;
  line += log.kernels().empty() ? " nothing to do\n" : "\n";
  std::fputs(line.c_str(), stderr);
}

}  // namespace infini::ops
