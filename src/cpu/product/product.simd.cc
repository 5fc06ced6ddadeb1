// Matrix products on the vector units: chooses a method from `cpu/product/`.

#include <type_traits>

#include "cpu/base/kernel.h"
#include "cpu/product/blocked.h"
#include "cpu/product/driver.h"
#include "cpu/product/streaming.h"

namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL {
namespace {

template <typename T>
using StreamedWords = std::conditional_t<std::is_same_v<T, BFloat16>, BFloat16Pairs, FloatWords<T>>;

template <typename T>
Method ChooseMethod(const Product::Args& args) {
  if (args.b.IsEncoded()) return BlockedFor<VectorUnit<FloatWords<T>>>(args);
  if (SuitsDotProducts<StreamedWords<T>>(args)) return DotProducts<StreamedWords<T>>::Get(args.k);
  if (args.m <= ScaledRows<T>::kMaxRows && args.b.column_stride == 1) {
    return ScaledRows<T>::Get();
  }
#if defined(__AVX512BF16__)
  // AMD issues `vdpbf16ps` as often as an fp32 multiply-add. On Sapphire Rapids it reaches only 0.6
  // of the rate of widening to fp32.
  if (std::is_same_v<T, BFloat16> && __builtin_cpu_is("amd")) {
    return BlockedFor<VectorUnit<BFloat16Pairs>>(args);
  }
#endif
  return BlockedFor<VectorUnit<FloatWords<T>>>(args);
}

bool MultiplyWithVectors(const Context& /*context*/, const Product::Args& args) {
  RunProduct(DispatchFloat(args.dtype, [](auto zero) { return ChooseMethod<decltype(zero)>; }),
             args);
  return true;
}

INFINI_OPS_CPU_KERNEL(Product, MultiplyWithVectors,
                      Features(kFloats, kDecodedFactors, kDrivenFeatures), /*priority=*/1);

}  // namespace
}  // namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL
