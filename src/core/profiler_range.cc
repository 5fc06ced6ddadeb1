#include "core/profiler_range.h"

namespace infini::ops {
namespace {

RangeMarkers registered;

}  // namespace

bool RegisterRangeMarkers(RangeMarkers markers) noexcept {
  registered = markers;
  return true;
}

ProfilerRange::ProfilerRange(const char* name) {
  if (registered.push != nullptr) registered.push(name);
}

ProfilerRange::~ProfilerRange() {
  if (registered.pop != nullptr) registered.pop();
}

}  // namespace infini::ops
