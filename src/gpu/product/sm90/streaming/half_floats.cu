#include "gpu/product/sm90/streaming/kernel.cuh"

namespace infini::ops::gpu::streaming {
namespace {

bool StreamingProduct(const Context& context, const Product::Args& args) {
  return DispatchHalfFloat(
      args.dtype, [&](auto zero) { return LaunchStreaming<decltype(zero)>(context, args); });
}

INFINI_OPS_GPU_KERNEL(Product, StreamingProduct, Level::kSm90,
                      Features(kHalfFloats, kFusedActivation), /*priority=*/3);

}  // namespace
}  // namespace infini::ops::gpu::streaming
