// Element-wise work on the dtypes that the SIMD layer lacks. It is compiled once, for any CPU.

#include "cpu/base/element_runs.h"
#include "cpu/base/kernel.h"
#include "cpu/base/streaming_stores.h"
#include "primitives/elementwise/any_element.h"
#include "primitives/elementwise/element_functions.h"

namespace infini::ops::cpu::baseline {
namespace {

template <typename T, typename Function>
void MapRun(const ElementRun& run, Function function) {
  T* const out = run.Start<T>(kOutElement);
  const T* const input = run.Start<T>(kInputElement);
  const T* const other = run.Start<T>(kOtherElement);
  const std::int64_t size = run.size;
  if (run.IsContiguous()) {
#pragma omp simd
    for (std::int64_t i = 0; i < size; ++i) out[i] = static_cast<T>(function(input[i], other[i]));
    return;
  }
  for (std::int64_t i = 0; i < size; ++i) {
    out[i * run.strides[kOutElement]] = static_cast<T>(
        function(input[i * run.strides[kInputElement]], other[i * run.strides[kOtherElement]]));
  }
}

auto Mapper(const MapElements::Args& args) {
  return [&](auto zero, auto function) {
    ForEachRun(args.out, args.input, args.other, kCostlyElement,
               [&](const ElementRun& run) { MapRun<decltype(zero)>(run, function); });
  };
}

bool MapDoubles(const Context& /*context*/, const MapElements::Args& args) {
  element::DispatchOnFloats<double>(args, Mapper(args));
  return true;
}

bool MapIntegers(const Context& /*context*/, const MapElements::Args& args) {
  element::DispatchIntegerArithmetic(args, Mapper(args));
  return true;
}

bool RectifyIntegers(const Context& /*context*/, const MapElements::Args& args) {
  element::DispatchIntegerRelu(args, Mapper(args));
  return true;
}

INFINI_OPS_CPU_KERNEL(MapElements, MapDoubles, element::kDoubleMaps, /*priority=*/2);
INFINI_OPS_CPU_KERNEL(MapElements, MapIntegers, element::kIntegerArithmetic, /*priority=*/1);
INFINI_OPS_CPU_KERNEL(MapElements, RectifyIntegers, element::kIntegerRelu);

bool ConvertScalars(const Context& /*context*/, const ConvertElements::Args& args) {
  const DataType from = args.input.dtype(), to = args.out.dtype();
  const std::int64_t cost = from == to ? kCheapElement : kCostlyElement;
  ForEachRun(args.out, args.input, args.input, cost, [&](const ElementRun& run) {
    void* const out = run.starts[kOutElement];
    const void* const input = run.starts[kInputElement];
    const std::int64_t out_stride = run.strides[kOutElement];
    const std::int64_t input_stride = run.strides[kInputElement];
    if (from == to) {
      const std::size_t bytes = args.out.element_size();
      if (!run.streams) return CopyElements(out, out_stride, input, input_stride, run.size, bytes);
      StreamElements(out, out_stride, input, input_stride, run.size, bytes,
                     static_cast<const char*>(input) + kReadAheadBytes);
      return FinishStreaming();
    }
    for (std::int64_t i = 0; i < run.size; ++i) {
      StoreElement(out, to, i * out_stride, LoadElement(input, from, i * input_stride));
    }
  });
  return true;
}

INFINI_OPS_CPU_KERNEL(ConvertElements, ConvertScalars, kElementTypes);

bool FillByCopying(const Context& context, const FillElements::Args& args) {
  const ElementBytes element(args.value, args.out.dtype());
  return ConvertScalars(context, {Tensor(element.bytes, {}, args.out.dtype()), args.out});
}

INFINI_OPS_CPU_KERNEL(FillElements, FillByCopying, kElementTypes);

}  // namespace
}  // namespace infini::ops::cpu::baseline
