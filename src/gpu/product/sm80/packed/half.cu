#include "gpu/product/sm80/packed/kernel.cuh"

namespace infini::ops::gpu::packed {
namespace {

bool PackedHalfProduct(const Context& context, const Product::Args& args) {
  return LaunchOnAmpere<Half>(context, args);
}

INFINI_OPS_GPU_KERNEL(Product, PackedHalfProduct, Level::kSm80,
                      Features(DataType::kFloat16, kPackedFeatures), /*priority=*/10);

}  // namespace
}  // namespace infini::ops::gpu::packed
