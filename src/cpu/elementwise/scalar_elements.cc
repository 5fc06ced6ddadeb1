// Element-wise work on the dtypes that the SIMD layer lacks. It is compiled once, for any CPU.

#include "cpu/base/element_runs.h"
#include "cpu/base/kernel.h"
#include "cpu/base/streaming_stores.h"
#include "primitives/elementwise/any_element.h"
#include "primitives/elementwise/element_functions.h"

namespace infini::ops::cpu::baseline {
namespace {

// Below the SIMD kernels of the same level.
constexpr int kLastResort = -1;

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

bool MapScalars(const Context& /*context*/, const MapElements::Args& args) {
  const auto map = [&](auto zero, auto function) {
    ForEachRun(args.out, args.input, args.other, kCostlyElement,
               [&](const ElementRun& run) { MapRun<decltype(zero)>(run, function); });
  };
  if (IsInteger(args.out.dtype())) {
    element::DispatchOnIntegers(args, map);
  } else {
    element::DispatchOnFloats<double, double>(args, map);
  }
  return true;
}

INFINI_OPS_CPU_KERNEL(MapElements, MapScalars, Features(), kLastResort);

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

INFINI_OPS_CPU_KERNEL(ConvertElements, ConvertScalars, Features(), kLastResort);

bool FillByCopying(const Context& context, const FillElements::Args& args) {
  const ElementBytes element(args.value, args.out.dtype());
  return ConvertScalars(context, {Tensor(element.bytes, {}, args.out.dtype()), args.out});
}

INFINI_OPS_CPU_KERNEL(FillElements, FillByCopying, Features());

}  // namespace
}  // namespace infini::ops::cpu::baseline
