// Products of bf16 and of int8 on AMX. A few rows are left to the streaming methods.

#include "cpu/base/kernel.h"
#include "cpu/product/epilogues.h"
#include "cpu/product/tile_unit.h"
#include "primitives/product/gated_product.h"

namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL {
namespace {

// Below this, dot products are as fast, and have nothing to pack.
constexpr int64_t kMinRows = 5;

bool SuitsTiles(const MatrixProduct::Args& args) {
  return args.dtype == DataType::kBFloat16 && args.m >= kMinRows;
}

bool MultiplyWithTiles(const Context& /*context*/, const MatrixProduct::Args& args) {
  if (!SuitsTiles(args)) return false;
  RunMatrixProduct<BFloat16>(BlockedFor<TileUnit<BFloat16Pairs>>(args), args);
  return true;
}

bool MultiplyGatedWithTiles(const Context& /*context*/, const GatedProduct::Args& args) {
  if (!SuitsTiles(args.product)) return false;
  RunGatedProduct<BFloat16>(BlockedFor<TileUnit<BFloat16Pairs>>(args.product), args.product);
  return true;
}

bool MultiplyInt8WithTiles(const Context& /*context*/, const ScaledInt8Product::Args& args) {
  if (args.m < kMinRows) return false;
  RunScaledInt8Product(BlockedFor<TileUnit<Int8Quads>>(args), args);
  return true;
}

INFINI_OPS_CPU_KERNEL(MatrixProduct, MultiplyWithTiles, Features());
INFINI_OPS_CPU_KERNEL(GatedProduct, MultiplyGatedWithTiles, Features());
INFINI_OPS_CPU_KERNEL(ScaledInt8Product, MultiplyInt8WithTiles, Features());

}  // namespace
}  // namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL
