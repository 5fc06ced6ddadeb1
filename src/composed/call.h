#pragma once

// Kernels for a platform that has an operator library instead of a kernel language. They are
// composed from the few calls of vendor.h, which `composed/<platform>/` implements.

#include <cstddef>
#include <vector>

#include "core/kernel.h"
#include "infini/ops/tensor.h"

#include INFINI_OPS_COMPOSED_RUNTIME

namespace infini::ops::composed {

inline constexpr Device::Type kPlatform = Device::Type::INFINI_OPS_COMPOSED_PLATFORM;
using VendorRuntime = Runtime<kPlatform>;

// One call's stream and scratch memory. The memory stays valid for all that is queued on the
// stream while this object lives.
class Call {
 public:
  explicit Call(const Context& context) : context_(context) {}
  ~Call();
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  Device device() const { return context_.device; }
  VendorRuntime::Stream stream() const {
    return static_cast<VendorRuntime::Stream>(context_.handle.stream());
  }

  // From the handle's workspace if there is one, else from blocks that this stream used before.
  void* Allocate(std::size_t bytes);
  Tensor Empty(const Tensor::Shape& shape, DataType dtype);

  struct Block {
    Device device;
    void* stream;
    std::size_t bytes;
    void* data;
  };

 private:
  const Context& context_;
  std::size_t workspace_used_ = 0;
  std::vector<Block> blocks_;
};

}  // namespace infini::ops::composed

#define INFINI_OPS_COMPOSED_KERNEL(Op, Function, supported)       \
  [[maybe_unused]] static const bool INFINI_OPS_UNIQUE(kKernel) = \
      RegisterKernel(MakeKernel<Op, Function>(#Function, kPlatform, Level::kBaseline, supported))
