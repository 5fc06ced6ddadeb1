#pragma once

#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include <utility>

#include "torch/c10.h"
#include "torch/external_streams.h"

namespace infini::ops {

// For the platforms whose torch has `c10::cuda`. `Stream` is the same pointer as torch's
// `cudaStream_t`, if not always the same type.
template <typename Stream>
struct CudaLikeC10 {
  static constexpr c10::DeviceType kDeviceType = c10::DeviceType::CUDA;

  using StreamGuard = c10::cuda::CUDAStreamGuard;

  static c10::cuda::CUDAStream GetStreamFromExternal(Stream stream, c10::DeviceIndex index) {
    if (IsLegacyDefaultStream(stream)) return c10::cuda::getDefaultCUDAStream(index);
    using TorchStream = decltype(std::declval<c10::cuda::CUDAStream>().stream());
    return c10::cuda::getStreamFromExternal(reinterpret_cast<TorchStream>(stream), index);
  }
};

}  // namespace infini::ops
