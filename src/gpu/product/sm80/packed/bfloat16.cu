#include "gpu/product/sm80/packed/kernel.cuh"

namespace infini::ops::gpu::packed {
namespace {

bool PackedBFloat16Product(const Context& context, const Product::Args& args) {
  return LaunchOnAmpere<BFloat16>(context, args);
}

INFINI_OPS_GPU_KERNEL(Product, PackedBFloat16Product, Level::kSm80,
                      Features(DataType::kBFloat16, kPackedFeatures), /*priority=*/11);

}  // namespace
}  // namespace infini::ops::gpu::packed
