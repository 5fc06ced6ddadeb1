// A thread owns whole rows. A gated row is first rounded into scratch memory.

#include "primitives/elementwise/quantize_rows.h"

#include "cpu/base/kernel.h"
#include "cpu/base/parallel.h"
#include "cpu/elementwise/activation.h"
#include "cpu/elementwise/quantize.h"

namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL {
namespace {

using Op = QuantizeRows;

template <typename T>
void QuantizeRange(const Op::Args& args, const StridedSpace<4>& rows, int64_t begin, int64_t end) {
  const int64_t width = Dim(args.input, -1), stride = args.input.stride(-1);
  const Scratch<T> gated(args.gate != nullptr ? width : 0);
  for (int64_t row = begin; row < end; ++row) {
    const Offsets<4> offsets = rows[row];
    const T* const input = DataAs<T>(args.input) + offsets[Op::kInput];
    const auto quantize = [&](const T* values, int64_t values_stride) {
      QuantizeRow(args.quantization.quantizer, values, values_stride, width,
                  DataAs<uint8_t>(args.out) + offsets[Op::kOut], args.out.stride(-1),
                  DataAs<float>(args.quantization.scales) + offsets[Op::kScales]);
    };
    if (args.gate == nullptr) {
      quantize(input, stride);
      continue;
    }
    const T* const up = DataAs<T>(args.up) + offsets[Op::kUp];
    ForEachVector(width, [&, gate = *args.gate](int64_t i, int count) {
      const Vector g = LoadStrided(input + i * stride, stride, count);
      const Vector u = LoadStrided(up + i * stride, stride, count);
      StorePartial(&gated[i], ApplyGate(gate, g, u), count);
    });
    quantize(gated.data(), 1);
  }
}

bool QuantizeEachRow(const Context& /*context*/, const Op::Args& args) {
  const auto quantize =
      DispatchFloat(args.input.dtype(), [](auto zero) { return QuantizeRange<decltype(zero)>; });
  const StridedSpace<4> rows = args.Rows();
  ParallelFor(rows.count, GrainFor(4 * Dim(args.input, -1)),
              [&](int64_t begin, int64_t end) { quantize(args, rows, begin, end); });
  return true;
}

bool MeasureThenQuantize(const Context& context, const Op::Args& args) {
  const StridedSpace<4> rows = args.Rows();
  const int64_t width = Dim(args.input, -1);
  const Scratch<float> of_row(rows.count);
  DispatchFloat(args.input.dtype(), [&](auto zero) {
    const auto* const input = DataAs<decltype(zero)>(args.input);
    ParallelFor(rows.count, GrainFor(width), [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        of_row[row] = LargestFinite(input + rows[row][Op::kInput], args.input.stride(-1), width);
      }
    });
  });
  const Quantizer& quantizer = args.quantization.quantizer;
  *DataAs<float>(args.quantization.scales) =
      quantizer.ScaleFor(LargestFinite(of_row.data(), 1, rows.count), quantizer.LoadBound());
  return QuantizeEachRow(context,
                         {args.input, args.up, nullptr, args.quantization.AsStatic(), args.out});
}

INFINI_OPS_CPU_KERNEL(QuantizeRows, QuantizeEachRow, Features(kFloats, kGatedQuantization),
                      /*priority=*/1);
INFINI_OPS_CPU_KERNEL(QuantizeRows, MeasureThenQuantize,
                      Features(kFloats, kQuantizedTypes, Op::Feature::kWholeTensorAmax));

}  // namespace
}  // namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL
