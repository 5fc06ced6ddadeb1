#include "gpu/product/sm90/tall/ragged/fp8_consumer.cuh"
#include "gpu/product/sm90/tall/ragged/kernel.cuh"

namespace infini::ops::gpu::tall::ragged {
namespace {

bool RaggedFp8Product(const Context& context, const Product::Args& args) {
  return LaunchRagged<Float8E4M3, Fp8Consumer>(context, args);
}

INFINI_OPS_GPU_KERNEL(Product, RaggedFp8Product, Level::kSm90,
                      Features(DataType::kFloat8E4M3, Product::Feature::kDepthScales,
                               kRaggedFeatures),
                      /*priority=*/1);

}  // namespace
}  // namespace infini::ops::gpu::tall::ragged
