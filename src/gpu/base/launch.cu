#include "gpu/base/launch.h"

#include <mutex>
#include <set>
#include <utility>

namespace infini::ops::gpu {
namespace {

#ifdef INFINI_OPS_NVIDIA

unsigned Count(dim3 extent) { return extent.x * extent.y * extent.z; }

// Lifts a kernel's limits on shared memory and cluster size, once per device.
void LiftLimits(const Context& context, const void* kernel) {
  static std::mutex mutex;
  static auto& lifted = *new std::set<std::pair<const void*, int>>;  // At most one per kernel.
  const std::lock_guard<std::mutex> lock(mutex);
  if (lifted.count({kernel, context.device.index()}) != 0) return;
  cudaFuncAttributes attributes{};
  CheckCuda(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel");
  const auto most = FactsOf(context).shared_bytes_per_block - attributes.sharedSizeBytes;
  CheckCuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                 static_cast<int>(most)),
            "raising a kernel's shared memory");
  if (FactsOf(context).level == Level::kSm90) {
    CheckCuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1),
              "allowing large clusters");
  }
  lifted.emplace(kernel, context.device.index());
}

cudaError_t Start(const Context& context, const void* kernel, const LaunchShape& shape,
                  void** arguments) {
  if (shape.shared_bytes > 0 || Count(shape.cluster) > 8) LiftLimits(context, kernel);
  cudaLaunchAttribute attributes[2];
  cudaLaunchConfig_t config{shape.grid,        shape.block, shape.shared_bytes,
                            StreamOf(context), attributes,  0};
  if (FactsOf(context).overlaps_launches) {
    cudaLaunchAttribute& overlap = attributes[config.numAttrs++];
    overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    overlap.val.programmaticStreamSerializationAllowed = 1;
  }
  if (Count(shape.cluster) > 1) {
    cudaLaunchAttribute& cluster = attributes[config.numAttrs++];
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {shape.cluster.x, shape.cluster.y, shape.cluster.z};
  }
  return cudaLaunchKernelExC(&config, kernel, arguments);
}

#else

cudaError_t Start(const Context& context, const void* kernel, const LaunchShape& shape,
                  void** arguments) {
  return cudaLaunchKernel(kernel, shape.grid, shape.block, arguments, shape.shared_bytes,
                          StreamOf(context));
}

#endif

}  // namespace

void LaunchKernel(const Context& context, const void* kernel, const LaunchShape& shape,
                  void** arguments) {
  if (context.check_only) return;  // See `Rehearse`.
  if (shape.grid.x == 0 || shape.grid.y == 0 || shape.grid.z == 0) return;
  CheckCuda(Start(context, kernel, shape, arguments), "launching a kernel");
}

}  // namespace infini::ops::gpu
