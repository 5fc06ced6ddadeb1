#pragma once

#include <cstdint>
#include <string>

namespace infini::ops {

/// Where a tensor's memory lives: a platform and the index of one of its devices.
class Device {
 public:
  enum class Type : std::int8_t {
    kCpu,
    kNvidia,
    kCambricon,
    kAscend,
    kMetax,
    kMoore,
    kIluvatar,
    kHygon,
  };

  constexpr Device() = default;
  constexpr Device(Type type, int index = 0) : type_(type), index_(index) {}

  constexpr Type type() const { return type_; }
  constexpr int index() const { return index_; }

  /// `"cpu"`, or the platform and the index, as in `"nvidia:0"`.
  std::string ToString() const;

  friend constexpr bool operator==(const Device& a, const Device& b) {
    return a.type_ == b.type_ && a.index_ == b.index_;
  }
  friend constexpr bool operator!=(const Device& a, const Device& b) { return !(a == b); }

 private:
  Type type_ = Type::kCpu;
  int index_ = 0;
};

/// Waits for `stream`, then throws and clears the first bad index that a kernel met on `device`.
/// The CPU checks indices during the call, so there is never anything to report for it.
void CheckErrors(Device device, void* stream = nullptr);

}  // namespace infini::ops
