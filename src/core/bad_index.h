#pragma once

#include <cstdint>

#include "core/check.h"

namespace infini::ops {

// The first bad index met on a device, in its memory. The texts are host pointers, which kernels
// only copy.
struct BadIndexRecord {
  int is_set;
  const char* op;
  const char* argument;
  std::int64_t index;
  std::int64_t limit;

  // A kernel on another stream may be halfway through the record; a later check reports it.
  bool IsComplete() const { return is_set != 0 && op != nullptr && argument != nullptr; }

  [[noreturn]] void Raise() const {
    Fail(Error::Kind::kBadIndex, op, ": ", argument, " holds ", index,
         ", which is out of range [0, ", limit, ")");
  }
};

}  // namespace infini::ops
