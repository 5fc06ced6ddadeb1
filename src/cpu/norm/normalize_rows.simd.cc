// A thread owns whole rows. The second pass finds its row in the cache, and prefetches the next.
// A row to be quantized goes to scratch memory first.

#include "primitives/norm/normalize_rows.h"

#include <cmath>

#include "cpu/base/kernel.h"
#include "cpu/base/parallel.h"
#include "cpu/base/simd.h"
#include "cpu/base/streaming_stores.h"
#include "cpu/elementwise/quantize.h"
#include "primitives/elementwise/elementwise.h"
#include "primitives/norm/moments.h"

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

// In blocks, so that an outlier swallows the small terms of its own block only.
template <bool kWithValues, typename Produce>
RowSums SumRow(int64_t width, const Produce& produce) {
  constexpr int64_t kBlockSize = 64 * kLanes;
  // Four sums in turn hide the latency of an addition.
  const auto rotate = [](Vector(&sums)[4], Vector newest) {
    sums[0] = sums[1];
    sums[1] = sums[2];
    sums[2] = sums[3];
    sums[3] = newest;
  };
  const auto join = [](const Vector(&sums)[4]) {
    return ReduceSum((sums[0] + sums[1]) + (sums[2] + sums[3]));
  };
  double all_values = 0, all_squares = 0;
  for (int64_t first = 0; first < width; first += kBlockSize) {
    Vector values[4] = {}, squares[4] = {};
    const int64_t size = width - first < kBlockSize ? width - first : kBlockSize;
    ForEachVector(size, [&](int64_t i, int count) {
      const Vector x = produce(first + i, count);
      if constexpr (kWithValues) rotate(values, values[0] + x);
      rotate(squares, Fma(x, x, squares[0]));
    });
    if constexpr (kWithValues) all_values += join(values);
    all_squares += join(squares);
  }
  return {static_cast<float>(all_values), static_cast<float>(all_squares)};
}

template <typename Produce>
float InverseRms(int64_t width, float eps, const Produce& produce) {
  const float squares = SumRow<false>(width, produce).squares;
  return 1 / std::sqrt(squares / static_cast<float>(width) + eps);
}

template <typename T, bool kDense>
Moments MomentsOf(const Row<T, kDense> row, int64_t width) {
  const float inverse_width = 1 / static_cast<float>(width);
  const auto element = [=](int64_t i, int count) { return row.Load(i, count); };
  const Moments rough(0, SumRow<true>(width, element), inverse_width);
  if (rough.AreAccurate()) return rough;
  const auto deviation = [=](int64_t i, int count) {
    return KeepFirst(row.Load(i, count) - rough.offset, count, 0);
  };
  return {rough.offset, SumRow<true>(width, deviation), inverse_width};
}

// The weight and the bias of a call, which have one dtype: `T` or fp32.
template <typename P, bool kDense>
struct Parameters {
  explicit Parameters(const Op::Args& args) : weight(RowOf(args.weight)), bias(RowOf(args.bias)) {}

  static Row<P, kDense> RowOf(const Tensor* parameter) {
    if (parameter == nullptr) return {nullptr, 0};
    return {DataAs<P>(*parameter), parameter->stride(0)};
  }

  Vector Apply(Vector x, int64_t i, int count) const {
    if (__builtin_expect(has_both, 1)) return Fma(x, weight.Load(i, count), bias.Load(i, count));
    if (weight.data != nullptr) return x * weight.Load(i, count);
    return bias.data != nullptr ? x + bias.Load(i, count) : x;
  }

  Row<P, kDense> weight, bias;
  bool has_both = weight.data != nullptr && bias.data != nullptr;
};

DataType ParameterType(const Op::Args& args) {
  if (args.weight != nullptr) return args.weight->dtype();
  return args.bias != nullptr ? args.bias->dtype() : args.input.dtype();
}

// Whether the output goes past the caches, which makes a large `layer_norm` in fp32 1.1 to 1.5
// times as fast on an EPYC. Its rows must be whole lines.
bool Streams(const Op::Args& args) {
  const auto element_bytes = static_cast<int64_t>(args.out.element_size());
  return args.subtracts_mean && args.out.data() != args.input.data() &&
         static_cast<int64_t>(args.out.numel()) * element_bytes >= kLeastStreamedBytes &&
         Dim(args.out, -1) * element_bytes % kCacheLineBytes == 0 &&
         HasAlignedRows(args.out, kCacheLineBytes);
}

using RowOffsets = Offsets<Op::kOperands>;

template <typename T, bool kDense>
void NormalizeRow(const Op::Args& args, const RowOffsets& offsets, const Row<T, kDense> out,
                  int64_t to_next_input, bool streams = false) {
  const auto row_of = [&](Op::Operand operand) {
    return Row<T, kDense>{DataAs<T>(args[operand]) + offsets[operand],
                          args[operand].strides().back()};
  };
  const int64_t width = Dim(args.input, -1);
  const auto input = row_of(Op::kInput);
  const auto store = [=](const auto result) {
    ForEachVector(width, [=](int64_t i, int count) {
      Prefetch(input.data, to_next_input + i);
      out.Store(i, result(i, count), count);
    });
  };
  const auto with_parameters = [&](auto body) {
    if (ParameterType(args) == DataType::kFloat32) return body(Parameters<float, kDense>(args));
    body(Parameters<T, kDense>(args));
  };

  if (args.subtracts_mean) {
    const Moments moments = MomentsOf(input, width);
    const float scale = 1 / std::sqrt(moments.variance + args.eps);
    const Vector shift = Broadcast(-moments.offset * scale);
    return with_parameters([&](const auto parameters) {
      const auto result = [=](int64_t i, int count) {
        const Vector deviation = input.Load(i, count) - moments.pivot;
        return parameters.Apply(Fma(deviation, Broadcast(scale), shift), i, count);
      };
      if (!kDense || !streams) return store(result);
      // This pass is too short for the next row to arrive: on Zen 5, two rows ahead gain a tenth.
      ForEachVector(width, [=](int64_t i, int /*count*/) {
        Prefetch(input.data, 2 * to_next_input + i);
        Stream(out.data + i, result(i, kLanes));
      });
    });
  }

  const auto source = row_of(args.residual != nullptr ? Op::kSum : Op::kInput);
  float scale = 0;
  if (args.residual != nullptr) {
    const auto residual = row_of(Op::kOther);
    scale = InverseRms(width, args.eps, [&](int64_t i, int count) {
      const Vector sum = input.Load(i, count) + residual.Load(i, count);
      source.Store(i, sum, count);
      return source.Load(i, count);
    });
  } else {
    scale = InverseRms(width, args.eps, [&](int64_t i, int count) { return input.Load(i, count); });
  }

  if (args.gate != nullptr) {
    const auto gate = row_of(Op::kOther);
    const bool is_silu = args.activation == Activation::kSilu;
    return with_parameters([&](const auto parameters) {
      store([=](int64_t i, int count) {
        const Vector g = gate.Load(i, count);
        Vector x = input.Load(i, count) * scale;
        if (parameters.weight.data != nullptr) x *= parameters.weight.Load(i, count);
        return x * TimesSigmoid(is_silu ? g : Broadcast(1), g);
      });
    });
  }
  if (args.weight == nullptr) {
    return store([=](int64_t i, int count) { return source.Load(i, count) * scale; });
  }
  with_parameters([&, addend = args.WeightAddend()](const auto parameters) {
    store([=](int64_t i, int count) {
      return source.Load(i, count) * scale * (parameters.weight.Load(i, count) + addend);
    });
  });
}

template <typename T, bool kDense>
void NormalizeRange(const Op::Args& args, const Op::Space& rows, int64_t begin, int64_t end) {
  const int64_t to_next_input = rows.dimensions[0].strides[Op::kInput];
  const int64_t width = Dim(args.input, -1), out_stride = args.out.stride(-1);
  if (args.quantization == nullptr) {
    const bool streams = Streams(args);
    for (int64_t row = begin; row < end; ++row) {
      const RowOffsets offsets = rows[row];
      T* const out = DataAs<T>(args.out) + offsets[Op::kOut];
      NormalizeRow<T, kDense>(args, offsets, {out, out_stride}, to_next_input, streams);
    }
    if (streams) FinishStreaming();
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
  const DataType dtype = ParameterType(args);
  const bool keeps_dtype = (dtype == args.input.dtype() || dtype == DataType::kFloat32) &&
                           (args.bias == nullptr || args.bias->dtype() == dtype);
  bool is_dense = true;
  for (const auto member : {&Op::Args::weight, &Op::Args::bias}) {
    const Tensor* const parameter = args.*member;
    if (parameter == nullptr) continue;
    if (!keeps_dtype && parameter->dtype() != DataType::kFloat32) {
      const Scratch<float> floats(Dim(*parameter, 0));
      const Tensor widened(floats.data(), parameter->shape(), DataType::kFloat32, context.device);
      Run<ConvertElements>(context, {*parameter, widened});
      Op::Args converted = args;
      converted.*member = &widened;
      return NormalizeRowsInTwoPasses(context, converted);
    }
    is_dense = is_dense && parameter->stride(0) == 1;
  }
  for (const Op::Operand operand : {Op::kInput, Op::kOut, Op::kOther, Op::kSum}) {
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
                      Features(kFloatNorms, kQuantizedNorms, kGatedNorms, kCenteredNorms));

}  // namespace
}  // namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL
