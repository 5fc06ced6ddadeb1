#pragma once

#include <cstdint>

#include "core/bad_index.h"
#include "gpu/base/device.h"
#include "primitives/attention/attention.h"

namespace infini::ops::gpu {

BadIndexRecord* RecordOf(int device_index);

// Checks the values of one index argument inside a kernel, which takes the guard by value. The
// kernel skips or zero-fills what is out of range, and `CheckErrors` reports it later.
class IndexGuard {
 public:
  // `argument` must be a string literal. Attention needs none.
  explicit IndexGuard(const Context& context, const char* argument = nullptr);

  // Whether `0 <= index < limit`.
  __device__ bool Check(std::int64_t index, std::int64_t limit) const {
    if (index >= 0 && index < limit) return true;
    Report(index, limit);
    return false;
  }

  __device__ void Report(std::int64_t index, std::int64_t limit) const {
    Report(argument_, index, limit);
  }

  // For attention, whose many index arguments name themselves. It does nothing unless `bad` is set.
  __device__ void Report(const attention::BadIndex& bad) const {
    if (bad) Report(bad.name, bad.value, bad.limit);
  }

 private:
  __device__ void Report(const char* argument, std::int64_t index, std::int64_t limit) const {
    if (atomicCAS(&record_->is_set, 0, 1) != 0) return;
    record_->op = op_;
    record_->argument = argument;
    record_->index = index;
    record_->limit = limit;
  }

  BadIndexRecord* record_;
  const char* op_;
  const char* argument_;
};

// Waits for the stream, then throws and clears the device's record if it is set.
void RaiseBadIndex(int device_index, cudaStream_t stream);

}  // namespace infini::ops::gpu
