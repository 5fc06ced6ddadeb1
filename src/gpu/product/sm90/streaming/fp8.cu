#include "gpu/product/sm90/streaming/kernel.cuh"

namespace infini::ops::gpu::streaming {
namespace {

bool StreamingFp8Product(const Context& context, const Product::Args& args) {
  return LaunchStreaming<Float8E4M3>(context, args);
}

INFINI_OPS_GPU_KERNEL(Product, StreamingFp8Product, Level::kSm90,
                      Features(DataType::kFloat8E4M3, Product::Feature::kDepthScales),
                      /*priority=*/6);

}  // namespace
}  // namespace infini::ops::gpu::streaming
