#include "core/fork.h"

#include <pthread.h>

#include <cstdint>
#include <fstream>
#include <sstream>
#include <string>

namespace infini::ops {
namespace {

// Finds a fork that happened before this library was loaded, when the parent may already have run
// OpenMP through another library. The ninth field of Linux's `stat` holds the process flags.
bool ForkedWithoutExec() {
  constexpr std::uint64_t kForkNoExecFlag = 0x40;
  std::string line;
  std::getline(std::ifstream("/proc/self/stat"), line);
  std::istringstream after_name(line.substr(line.rfind(')') + 1));
  std::string skipped;
  for (int field = 3; field < 9; ++field) after_name >> skipped;
  std::uint64_t flags = 0;
  after_name >> flags;
  return (flags & kForkNoExecFlag) != 0;
}

bool in_forked_child = [] {
  pthread_atfork(nullptr, nullptr, [] { in_forked_child = true; });
  return ForkedWithoutExec();
}();

}  // namespace

bool InForkedChild() { return in_forked_child; }

}  // namespace infini::ops
