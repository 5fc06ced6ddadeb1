#include "gpu/product/sm90/packed/kernel.cuh"

namespace infini::ops::gpu::packed {
namespace {

bool HopperPackedHalfProduct(const Context& context, const Product::Args& args) {
  return LaunchOnHopper<Half>(context, args);
}

INFINI_OPS_GPU_KERNEL(Product, HopperPackedHalfProduct, Level::kSm90,
                      Features(DataType::kFloat16, kPackedFeatures), /*priority=*/10);

}  // namespace
}  // namespace infini::ops::gpu::packed
