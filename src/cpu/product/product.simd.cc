// Matrix products on the vector units: chooses a method from `cpu/product/`.

#include <type_traits>

#include "cpu/base/kernel.h"
#include "cpu/product/blocked.h"
#include "cpu/product/epilogues.h"
#include "cpu/product/streaming.h"
#include "primitives/product/gated_product.h"

namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL {
namespace {

template <typename T>
using StreamedWords = std::conditional_t<std::is_same_v<T, BFloat16>, BFloat16Pairs, FloatWords<T>>;

template <typename Words, typename Args>
bool SuitsDotProducts(const Args& args) {
  return args.m <= DotProducts<Words>::kMaxRows && args.a.column_stride == 1 &&
         args.b.row_stride == 1;
}

template <typename T>
Method ChooseMethod(const MatrixProduct::Args& args) {
  if (SuitsDotProducts<StreamedWords<T>>(args)) return DotProducts<StreamedWords<T>>::Get(args.k);
  if (args.m <= ScaledRows<T>::kMaxRows && args.b.column_stride == 1) return ScaledRows<T>::Get();
#if defined(__AVX512BF16__)
  // AMD issues `vdpbf16ps` as often as an fp32 multiply-add. On Sapphire Rapids it reaches only 0.6
  // of the rate of widening to fp32.
  if (std::is_same_v<T, BFloat16> && __builtin_cpu_is("amd")) {
    return BlockedFor<VectorUnit<BFloat16Pairs>>(args);
  }
#endif
  return BlockedFor<VectorUnit<FloatWords<T>>>(args);
}

bool MultiplyWithVectors(const Context& /*context*/, const MatrixProduct::Args& args) {
  DispatchFloat(args.dtype, [&](auto zero) {
    using T = decltype(zero);
    RunMatrixProduct<T>(ChooseMethod<T>(args), args);
  });
  return true;
}

bool MultiplyGatedWithVectors(const Context& /*context*/, const GatedProduct::Args& args) {
  DispatchFloat(args.product.dtype, [&](auto zero) {
    using T = decltype(zero);
    RunGatedProduct<T>(ChooseMethod<T>(args.product), args.product);
  });
  return true;
}

bool MultiplyInt8WithVectors(const Context& /*context*/, const ScaledInt8Product::Args& args) {
  RunScaledInt8Product(SuitsDotProducts<Int8Pairs>(args) ? DotProducts<Int8Pairs>::Get(args.k)
                                                         : BlockedFor<VectorUnit<Int8Pairs>>(args),
                       args);
  return true;
}

INFINI_OPS_CPU_KERNEL(MatrixProduct, MultiplyWithVectors, Features());
INFINI_OPS_CPU_KERNEL(GatedProduct, MultiplyGatedWithVectors, Features());
INFINI_OPS_CPU_KERNEL(ScaledInt8Product, MultiplyInt8WithVectors, Features());

}  // namespace
}  // namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL
