#include "core/platform.h"

#include <map>
#include <mutex>
#include <string>

#include "composed/call.h"
#include "core/bad_index.h"

namespace infini::ops::composed {
namespace {

class ComposedPlatform : public Platform {
 public:
  int DeviceCount() const override {
    static const int kCount = VendorRuntime::DeviceCount();
    return kCount;
  }

  std::string Describe(int /*index*/) const override { return "through its operator library"; }

  Span<Level> Levels(int /*index*/) const override {
    static constexpr Level kLevels[] = {Level::kBaseline};
    return kLevels;
  }

  int ExchangeDevice(int index) const override { return VendorRuntime::ExchangeDevice(index); }

  // Only the PyTorch backend leaves a record; the kernels here check their indices on the host.
  void CheckErrors(int index, void* stream) const override {
    VendorRuntime::Synchronize(static_cast<VendorRuntime::Stream>(stream));
    BadIndexRecord bad{};
    VendorRuntime::Download(&bad, BadIndexRecordOf(index), sizeof(bad));
    if (!bad.IsComplete()) return;
    Clear(BadIndexRecordOf(index));
    bad.Raise();
  }

  void* BadIndexRecordOf(int index) const override {
    const std::lock_guard<std::mutex> lock(mutex_);
    if (!records_.contains(index)) {
      void* const record = VendorRuntime::Allocate(sizeof(BadIndexRecord));
      Clear(record);
      records_[index] = record;
    }
    return records_[index];
  }

 private:
  static void Clear(void* record) {
    static constexpr char kZeros[sizeof(BadIndexRecord)] = {};
    VendorRuntime::Upload(record, kZeros, sizeof(kZeros));
  }

  mutable std::mutex mutex_;
  mutable std::map<int, void*> records_;
};

[[maybe_unused]] const bool kRegistered = RegisterPlatform(kPlatform, new ComposedPlatform);

}  // namespace
}  // namespace infini::ops::composed
