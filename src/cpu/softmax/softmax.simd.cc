// A thread takes whole rows, and keeps a row's exponentials in fp32 until their sum is known.

#include <algorithm>
#include <cmath>

#include "cpu/base/kernel.h"
#include "cpu/base/parallel.h"
#include "cpu/base/simd.h"
#include "primitives/softmax/row_softmax.h"

namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL {
namespace {

// Partial sums are this short, so that the error hardly grows with the row.
constexpr std::int64_t kTermsPerLane = 64;
constexpr std::int64_t kTermsPerSum = kTermsPerLane * kLanes;

template <typename T>
void SoftmaxRow(const RowSoftmax::Args& args, const T* input, T* out, std::int64_t size,
                float* exponentials) {
  const std::int64_t input_stride = args.input_stride;
  const std::int64_t out_stride = args.out_stride;
  const float sign = args.Sign();
  const float factor = args.Factor();
  const auto load = [=](std::int64_t i, int count) {
    return KeepFirst(LoadStrided(input + i * input_stride, input_stride, count) * sign, count,
                     -kInfinity);
  };

  // Four maxima hide the instruction's latency.
  Vector maxima[4];
  for (Vector& maximum : maxima) maximum = Broadcast(-kInfinity);
  std::int64_t done = 0;
  for (; done + 4 * kLanes <= size; done += 4 * kLanes) {
    for (int j = 0; j < 4; ++j) maxima[j] = Max(maxima[j], load(done + j * kLanes, kLanes));
  }
  ForEachVector(size - done, [&](std::int64_t i, int count) {
    maxima[0] = Max(maxima[0], load(done + i, count));
  });
  const float maximum = ReduceMax(Max(Max(maxima[0], maxima[1]), Max(maxima[2], maxima[3])));

  constexpr std::int64_t kWriteAhead = 512;
  const std::int64_t next_row = args.rows.dimensions[0].strides[0];
  double total = 0;
  for (std::int64_t start = 0; start < size; start += kTermsPerSum) {
    Vector sum{};
    const std::int64_t terms = size - start < kTermsPerSum ? size - start : kTermsPerSum;
    ForEachVector(terms, [&](std::int64_t i, int count) {
      // Memory would idle during the arithmetic: fetch the next row, and the lines to be written.
      Prefetch(input, next_row + start + i);
      Prefetch(out, start + i + kWriteAhead);
      const Vector exponential = Exp((load(start + i, count) - maximum) * factor);
      StorePartial(exponentials + start + i, exponential, count);
      sum += exponential;
    });
    total += ReduceSum(sum);
  }

  const auto inverse = static_cast<float>(1 / total);
  ForEachVector(size, [=](std::int64_t i, int count) {
    StoreStrided(out + i * out_stride, out_stride, LoadPartial(exponentials + i, count) * inverse,
                 count);
  });
}

void SoftmaxRow(const RowSoftmax::Args& args, const double* input, double* out, std::int64_t size,
                float* /*exponentials*/) {
  const double sign = args.Sign();
  const double factor = args.scale == 0 ? 1 : args.scale * sign;
  double maximum = -HUGE_VAL;
  for (std::int64_t i = 0; i < size; ++i) {
    const double x = input[i * args.input_stride] * sign;
    if (x > maximum) maximum = x;
  }
  double total = 0;
  double excess = 0;  // Kahan's compensation: what rounding has added to the total.
  for (std::int64_t i = 0; i < size; ++i) {
    const double exponential = std::exp((input[i * args.input_stride] * sign - maximum) * factor);
    out[i * args.out_stride] = exponential;
    const double next = total + (exponential - excess);
    excess = (next - total) - (exponential - excess);
    total = next;
  }
  for (std::int64_t i = 0; i < size; ++i) out[i * args.out_stride] /= total;
}

template <typename T>
void SoftmaxRows(const RowSoftmax::Args& args) {
  ParallelFor(args.rows.count, GrainFor(4 * args.width), [&](std::int64_t begin, std::int64_t end) {
    const bool out_holds_floats = std::is_same_v<T, float> && args.out_stride == 1;
    const Scratch<float> scratch(out_holds_floats || std::is_same_v<T, double> ? 1 : args.width);
    for (std::int64_t row = begin; row < end; ++row) {
      const Offsets<2> offsets = args.rows[row];
      T* out = static_cast<T*>(args.out) + offsets[1];
      const std::int64_t visible = args.VisibleColumns(row);
      SoftmaxRow(args, static_cast<const T*>(args.input) + offsets[0], out, visible,
                 out_holds_floats ? reinterpret_cast<float*>(out) : scratch.data());
      for (std::int64_t i = visible; i < args.width; ++i) out[i * args.out_stride] = T{};
    }
  });
}

// Each lane has a row: `count` rows from `row` on, all in one run of the innermost dimension.
template <typename T>
void SoftmaxSideBySide(const RowSoftmax::Args& args, std::int64_t row, int count, Vector* columns) {
  const Offsets<2> offsets = args.rows[row];
  const T* input = static_cast<const T*>(args.input) + offsets[0];
  T* out = static_cast<T*>(args.out) + offsets[1];
  const auto& lane_strides = args.rows.dimensions[0].strides;
  const float sign = args.Sign();
  const float factor = args.Factor();

  Vector maximum = Broadcast(-kInfinity);
  for (std::int64_t i = 0; i < args.width; ++i) {
    columns[i] = LoadStrided(input + i * args.input_stride, lane_strides[0], count) * sign;
    maximum = Max(maximum, columns[i]);
  }
  Vector total{};
  for (std::int64_t start = 0; start < args.width; start += kTermsPerLane) {
    Vector sum{};
    for (std::int64_t i = start; i < start + kTermsPerLane && i < args.width; ++i) {
      columns[i] = Exp((columns[i] - maximum) * factor);
      sum += columns[i];
    }
    total += sum;
  }
  const Vector inverse = 1.0F / total;
  for (std::int64_t i = 0; i < args.width; ++i) {
    StoreStrided(out + i * args.out_stride, lane_strides[1], columns[i] * inverse, count);
  }
}

bool SoftmaxAcrossRows(const Context& /*context*/, const RowSoftmax::Args& args) {
  if (!args.HasScatteredColumns()) return false;
  const auto side_by_side =
      DispatchFloat(args.dtype, [](auto x) { return SoftmaxSideBySide<decltype(x)>; });
  const std::int64_t run = args.rows.dimensions[0].size;
  ParallelFor(args.rows.count, GrainFor(4 * args.width), [&](std::int64_t row, std::int64_t end) {
    const Scratch<Vector> columns(args.width);
    while (row < end) {
      const std::int64_t left = std::min({end - row, run - row % run, std::int64_t{kLanes}});
      side_by_side(args, row, static_cast<int>(left), columns.data());
      row += left;
    }
  });
  return true;
}

INFINI_OPS_CPU_KERNEL(RowSoftmax, SoftmaxAcrossRows, Features(kFloats, RowSoftmax::Feature::kScale),
                      /*priority=*/1);

bool SoftmaxAlongRows(const Context& /*context*/, const RowSoftmax::Args& args) {
  if (args.dtype == DataType::kFloat64) {
    SoftmaxRows<double>(args);
  } else {
    DispatchFloat(args.dtype, [&](auto x) { SoftmaxRows<decltype(x)>(args); });
  }
  return true;
}

INFINI_OPS_CPU_KERNEL(RowSoftmax, SoftmaxAlongRows,
                      Features(kFloats, DataType::kFloat64, kScaleAndCausal));

}  // namespace
}  // namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL
