#pragma once

#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include "runtime/nvidia.h"
#include "torch/c10.h"

namespace infini::ops {

template <>
struct C10<Device::Type::kNvidia> {
  static constexpr c10::DeviceType kDeviceType = c10::DeviceType::CUDA;

  using StreamGuard = c10::cuda::CUDAStreamGuard;

  static c10::cuda::CUDAStream GetStreamFromExternal(Runtime<Device::Type::kNvidia>::Stream stream,
                                                     c10::DeviceIndex index) {
    // As an external stream, the odd handle 1 would be taken for an id in torch's own pool.
    if (stream == cudaStreamLegacy) return c10::cuda::getDefaultCUDAStream(index);
    return c10::cuda::getStreamFromExternal(stream, index);
  }
};

}  // namespace infini::ops
