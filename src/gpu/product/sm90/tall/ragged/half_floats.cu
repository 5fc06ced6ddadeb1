#include "gpu/product/sm90/tall/ragged/half_consumer.cuh"
#include "gpu/product/sm90/tall/ragged/kernel.cuh"

namespace infini::ops::gpu::tall::ragged {
namespace {

bool RaggedProduct(const Context& context, const Product::Args& args) {
  return DispatchHalfFloat(args.dtype, [&](auto zero) {
    return LaunchRagged<decltype(zero), HalfConsumer>(context, args);
  });
}

INFINI_OPS_GPU_KERNEL(Product, RaggedProduct, Level::kSm90, Features(kHalfFloats, kRaggedFeatures),
                      /*priority=*/-1);

}  // namespace
}  // namespace infini::ops::gpu::tall::ragged
