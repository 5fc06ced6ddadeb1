// A thread owns whole rows. The second pass finds its row in the cache, and prefetches the next.
// A row to be quantized goes to scratch memory first.

#include "primitives/norm/normalize_rows.h"

#include <cmath>

#include "cpu/base/kernel.h"
#include "cpu/base/parallel.h"
#include "cpu/base/simd.h"
#include "cpu/elementwise/quantize.h"
#include "primitives/elementwise/elementwise.h"

namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL {
namespace {

using Op = NormalizeRows;

// With `kDense` the stride is a constant, and the loops have no branch.
template <typename T, bool kDense>
struct Row {
  Vector Load(int64_t i, int count) const { return LoadStrided(data + i * Step(), Step(), count); }
  void Store(int64_t i, Vector v, int count) const {
    StoreStrided(data + i * Step(), Step(), v, count);
  }
  int64_t Step() const { return kDense ? 1 : stride; }

  T* data;
  int64_t stride;
};

// In blocks, so that an outlier swallows the small squares of its own block only.
template <typename Produce>
float SumOfSquares(int64_t width, const Produce& produce) {
  constexpr int64_t kBlockSize = 64 * kLanes;
  double total = 0;
  for (int64_t first = 0; first < width; first += kBlockSize) {
    // Four sums in turn hide the latency of the multiply-add.
    Vector sums[4] = {};
    const int64_t size = width - first < kBlockSize ? width - first : kBlockSize;
    ForEachVector(size, [&](int64_t i, int count) {
      const Vector x = produce(first + i, count);
      const Vector newest = Fma(x, x, sums[0]);
      sums[0] = sums[1];
      sums[1] = sums[2];
      sums[2] = sums[3];
      sums[3] = newest;
    });
    total += ReduceSum((sums[0] + sums[1]) + (sums[2] + sums[3]));
  }
  return static_cast<float>(total);
}

using RowOffsets = Offsets<Op::kOperands>;

// The weight is `T` or fp32.
template <typename T, bool kDense>
void NormalizeRow(const Op::Args& args, const RowOffsets& offsets, const Row<T, kDense> out,
                  int64_t to_next_input) {
  const auto row_of = [&](Op::Operand operand) {
    return Row<T, kDense>{DataAs<T>(args[operand]) + offsets[operand],
                          args[operand].strides().back()};
  };
  const int64_t width = Dim(args.input, -1);
  const auto input = row_of(Op::kInput);
  const auto source = row_of(args.residual != nullptr ? Op::kSum : Op::kInput);

  float squares = 0;
  if (args.residual != nullptr) {
    const auto residual = row_of(Op::kResidual);
    squares = SumOfSquares(width, [&](int64_t i, int count) {
      const Vector sum = input.Load(i, count) + residual.Load(i, count);
      source.Store(i, sum, count);
      return source.Load(i, count);
    });
  } else {
    squares = SumOfSquares(width, [&](int64_t i, int count) { return input.Load(i, count); });
  }

  const float scale = 1 / std::sqrt(squares / static_cast<float>(width) + args.eps);
  if (args.weight == nullptr) {
    ForEachVector(width, [&](int64_t i, int count) {
      Prefetch(input.data, to_next_input + i);
      out.Store(i, source.Load(i, count) * scale, count);
    });
    return;
  }
  const auto store_weighted = [&, addend = args.WeightAddend()](auto zero) {
    using Weight = decltype(zero);
    const Row<Weight, kDense> weight{DataAs<Weight>(*args.weight), args.weight->stride(0)};
    ForEachVector(width, [=](int64_t i, int count) {
      Prefetch(input.data, to_next_input + i);
      out.Store(i, source.Load(i, count) * scale * (weight.Load(i, count) + addend), count);
    });
  };
  if (args.weight->dtype() == DataType::kFloat32) return store_weighted(0.0F);
  store_weighted(T{});
}

template <typename T, bool kDense>
void NormalizeRange(const Op::Args& args, const Op::Space& rows, int64_t begin, int64_t end) {
  const int64_t to_next_input = rows.dimensions[0].strides[Op::kInput];
  const int64_t width = Dim(args.input, -1), out_stride = args.out.stride(-1);
  if (args.quantization == nullptr) {
    for (int64_t row = begin; row < end; ++row) {
      const RowOffsets offsets = rows[row];
      T* const out = DataAs<T>(args.out) + offsets[Op::kOut];
      NormalizeRow<T, kDense>(args, offsets, {out, out_stride}, to_next_input);
    }
    return;
  }
  const Scratch<T> rounded(width);
  for (int64_t row = begin; row < end; ++row) {
    const RowOffsets offsets = rows[row];
    NormalizeRow<T, kDense>(args, offsets, {rounded.data(), 1}, to_next_input);
    QuantizeRow(args.quantization->quantizer, rounded.data(), 1, width,
                DataAs<uint8_t>(args.out) + offsets[Op::kOut], out_stride,
                DataAs<float>(args.quantization->scales) + offsets[Op::kScales]);
  }
}

bool NormalizeRowsInTwoPasses(const Context& context, const Op::Args& args) {
  if (args.weight != nullptr && args.weight->dtype() != args.input.dtype() &&
      args.weight->dtype() != DataType::kFloat32) {
    const Scratch<float> floats(Dim(*args.weight, 0));
    const Tensor weight(floats.data(), args.weight->shape(), DataType::kFloat32, context.device);
    Run<ConvertElements>(context, {*args.weight, weight});
    Op::Args converted = args;
    converted.weight = &weight;
    return NormalizeRowsInTwoPasses(context, converted);
  }
  bool is_dense = args.weight == nullptr || args.weight->stride(0) == 1;
  for (const Op::Operand operand : {Op::kInput, Op::kOut, Op::kResidual, Op::kSum}) {
    is_dense = is_dense && args[operand].stride(-1) == 1;
  }
  const auto normalize = DispatchFloat(args.input.dtype(), [&](auto zero) {
    using T = decltype(zero);
    return is_dense ? NormalizeRange<T, true> : NormalizeRange<T, false>;
  });
  const Op::Space rows = args.Rows();
  ParallelFor(rows.count, GrainFor(3 * Dim(args.input, -1)),
              [&](int64_t begin, int64_t end) { normalize(args, rows, begin, end); });
  return true;
}

INFINI_OPS_CPU_KERNEL(NormalizeRows, NormalizeRowsInTwoPasses,
                      Features(kFloatNorms, kQuantizedNorms));

}  // namespace
}  // namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL
