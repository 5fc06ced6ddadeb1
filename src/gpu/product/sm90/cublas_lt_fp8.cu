// The fp8 products of many rows at which cuBLASLt is faster than the tall product, by up to 14% on
// an H100. This is tried before that one.

#include "gpu/base/launch.h"
#include "gpu/product/sm80/cublas_lt/fp8.h"

namespace infini::ops::gpu {
namespace {

bool CublasLtScaledProduct(const Context& context, const Product::Args& args) {
  // With a scale for each line, it is up to 1.5 times slower at 128 and 256 rows, and level at 512.
  constexpr int kLeastRowsWithLineScales = 1024;
  if (args.a.scales.line_stride != 0 && args.m < kLeastRowsWithLineScales) return false;
  return TryCublasLtFp8(context, args);
}

INFINI_OPS_GPU_KERNEL(Product, CublasLtScaledProduct, Level::kSm90, Features(DataType::kFloat8E4M3),
                      /*priority=*/4);

}  // namespace
}  // namespace infini::ops::gpu
