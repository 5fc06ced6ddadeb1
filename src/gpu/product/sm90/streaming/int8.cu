#include "gpu/product/sm90/streaming/kernel.cuh"

namespace infini::ops::gpu::streaming {
namespace {

bool StreamingInt8Product(const Context& context, const Product::Args& args) {
  return LaunchStreaming<std::int8_t>(context, args);
}

INFINI_OPS_GPU_KERNEL(Product, StreamingInt8Product, Level::kSm90, Features(DataType::kInt8),
                      /*priority=*/5);

}  // namespace
}  // namespace infini::ops::gpu::streaming
