#pragma once

#include <cstddef>

#include "gpu/base/device.h"

namespace infini::ops::gpu {

// Device memory, aligned to 256 and with arbitrary contents, for the kernels that are launched
// while this object lives. Take it before the first launch, so that a failure writes nothing.
//
// It comes from the handle's workspace if there is one; else, during a capture, from an arena
// that the graph owns; else from a private pool, in stream order.
class Scratch {
 public:
  Scratch(const Context& context, std::size_t bytes);
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  template <typename T = void>
  T* data() const {
    return static_cast<T*>(data_);
  }

 private:
  cudaStream_t stream_;
  std::size_t bytes_;
  void* data_ = nullptr;
  bool is_pooled_ = false;
};

// The most that one more `Scratch` can take: what is left of the workspace, or without one
// `SIZE_MAX`.
std::size_t AvailableScratch(const Context& context);

// The largest count up to `wanted` whose `bytes_for(count)` is available, or else 1. The bytes must
// not fall as the count rises. So a short workspace means fewer splits, and not an error.
template <typename BytesFor>
int MostThatFitScratch(const Context& context, int wanted, const BytesFor& bytes_for) {
  const std::size_t available = AvailableScratch(context);
  int fits = 1;
  for (int count = wanted; fits < wanted; count = wanted - (wanted - fits) / 2) {
    if (static_cast<std::size_t>(bytes_for(count)) <= available) {
      fits = count;
    } else {
      wanted = count - 1;
    }
  }
  return fits;
}

// Counters that are zero when a call's kernels start, and that they must set back to zero: a
// captured graph then needs no node to clear them, which would break launch overlap. A call takes
// all of its counters in one object.
class ZeroedCounters {
 public:
  ZeroedCounters(const Context& context, std::size_t bytes);
  ~ZeroedCounters();
  ZeroedCounters(const ZeroedCounters&) = delete;
  ZeroedCounters& operator=(const ZeroedCounters&) = delete;

  template <typename T>
  T* data() const {
    return static_cast<T*>(data_);
  }

 private:
  cudaStream_t stream_;
  void* data_ = nullptr;
  bool is_pooled_ = false;
};

}  // namespace infini::ops::gpu
