#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "core/check.h"

namespace infini::ops {

// In place of a limit: `index` is a packed matrix whose tag is not that of the call.
inline constexpr std::int64_t kForeignTag = -1;

inline std::string DescribeForeignTag(std::string_view argument, std::int64_t matrix) {
  return Join({argument, " holds a matrix (number ", matrix,
               ") that was not packed for this format, shape, platform and version"});
}

// In place of a limit: `index` is a group that `g_idx` names more often than it has columns.
inline constexpr std::int64_t kCrowdedGroup = -2;

inline std::string DescribeCrowdedGroup(std::string_view argument, std::int64_t group) {
  return Join({argument, " holds ", group, " more often than that group has columns"});
}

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
    if (limit == kForeignTag)
      Fail(Error::Kind::kBadIndex, op, ": ", DescribeForeignTag(argument, index));
    if (limit == kCrowdedGroup)
      Fail(Error::Kind::kBadIndex, op, ": ", DescribeCrowdedGroup(argument, index));
    Fail(Error::Kind::kBadIndex, op, ": ", argument, " holds ", index,
         ", which is out of range [0, ", limit, ")");
  }
};

}  // namespace infini::ops
