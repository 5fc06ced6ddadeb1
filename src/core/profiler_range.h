#pragma once

namespace infini::ops {

// How a platform's profiler is told that a named range opens and closes on this thread.
struct RangeMarkers {
  void (*push)(const char* name) = nullptr;
  void (*pop)() = nullptr;
};

// Gives true, to initialize a constant with.
bool RegisterRangeMarkers(RangeMarkers markers) noexcept;

// Names the work queued during its life, if the build has markers.
class ProfilerRange {
 public:
  explicit ProfilerRange(const char* name);
  ~ProfilerRange();
  ProfilerRange(const ProfilerRange&) = delete;
  ProfilerRange& operator=(const ProfilerRange&) = delete;
};

}  // namespace infini::ops
