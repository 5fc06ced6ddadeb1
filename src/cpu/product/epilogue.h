// From a row of finished sums to a row of `out`.

#pragma once

#include <cstdint>
#include <type_traits>

#include "cpu/base/parallel.h"
#include "cpu/base/simd.h"
#include "cpu/base/simd/unzip.h"
#include "cpu/elementwise/activation.h"
#include "primitives/product/product.h"

namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL {

// The finished sums of `count` adjacent columns of `b`.
struct RowOfSums {
  int64_t group;
  int64_t row;
  int64_t column;
  int64_t count;
  const float* sums;
  int64_t part_stride;  // From a gate's sums to the up's.
};

using RowWriter = void (*)(const Product::Args& args, const RowOfSums& row);

// GCC takes these for too large, and a call for each vector costs 6% at a depth of 576.
#define INFINI_OPS_INLINE_LAMBDA __attribute__((always_inline))

// `alpha * sums + beta * addend` along a row. It holds copies, which the stores cannot alias.
template <typename T>
class ScaleAndAdd {
 public:
  // Sum `j` belongs to column `first + j`.
  ScaleAndAdd(const Epilogue& epilogue, const RowOfSums& row, int64_t first)
      : alpha_(epilogue.alpha),
        beta_(epilogue.beta),
        addend_(epilogue.addend.data),
        is_float32_(!std::is_same_v<T, float> && epilogue.has_float32_addend),
        offset_(epilogue.addend.Offset(row.group, row.row, first)),
        stride_(epilogue.addend.column_stride) {}

  INFINI_OPS_SIMD_INLINE Vector operator()(Vector sums, int64_t j, int count) const {
    const Vector scaled = sums * alpha_;
    if (addend_ == nullptr) return scaled;
    // NOLINTNEXTLINE(bugprone-branch-clone): the two are one only where `T` is float.
    const Vector addend = is_float32_ ? LoadAddend<float>(j, count) : LoadAddend<T>(j, count);
    return Fma(addend, Broadcast(beta_), scaled);
  }

 private:
  template <typename Addend>
  INFINI_OPS_SIMD_INLINE Vector LoadAddend(int64_t j, int count) const {
    return LoadStrided(static_cast<const Addend*>(addend_) + offset_ + j * stride_, stride_, count);
  }

  float alpha_;
  float beta_;
  const void* addend_;
  bool is_float32_;
  int64_t offset_;
  int64_t stride_;
};

// Stores `value(j, count)`, a vector of outputs from `j` on, along the row.
template <typename Out, typename Value>
INFINI_OPS_SIMD_INLINE void StoreRow(const MatrixView& view, const RowOfSums& row,
                                     const Value& value) {
  Out* const out = view.At<Out>(row.group, row.row, row.column);
  const int64_t stride = view.column_stride;
  ForEachVector(row.count, [&](int64_t j, int count) INFINI_OPS_INLINE_LAMBDA {
    StoreStrided(out + j * stride, stride, value(j, count), count);
  });
}

template <typename T, typename Out = T>
void WritePlainRow(const Product::Args& args, const RowOfSums& row) {
  const ScaleAndAdd<T> finish(args.epilogue, row, row.column);
  const float* const sums = row.sums;
  StoreRow<Out>(args.out, row, [&](int64_t j, int count) INFINI_OPS_INLINE_LAMBDA {
    return finish(LoadPartial(sums + j, count), j, count);
  });
}

template <typename T>
void WriteGatedRow(const Product::Args& args, const RowOfSums& row) {
  const ScaleAndAdd<T> finish_gate(args.epilogue, row, row.column);
  const ScaleAndAdd<T> finish_up(args.epilogue, row, row.column + args.UpOffset());
  const float *const gates = row.sums, *const ups = row.sums + row.part_stride;
  const Gate gate = args.epilogue.gate;
  StoreRow<T>(args.out, row, [&](int64_t j, int count) INFINI_OPS_INLINE_LAMBDA {
    return ApplyGate(gate, RoundTo<T>(finish_gate(LoadPartial(gates + j, count), j, count)),
                     RoundTo<T>(finish_up(LoadPartial(ups + j, count), j, count)));
  });
}

template <typename T>
void WriteInterleavedRow(const Product::Args& args, const RowOfSums& row) {
  const ScaleAndAdd<T> finish(args.epilogue, row, row.column);
  const float* const sums = row.sums;
  const auto rounded = [&](int64_t j, int count) INFINI_OPS_INLINE_LAMBDA {
    return RoundTo<T>(finish(LoadPartial(sums + j, count), j, count));
  };
  RowOfSums outputs = row;
  outputs.column /= 2;
  outputs.count /= 2;
  const Gate gate = args.epilogue.gate;
  StoreRow<T>(args.out, outputs, [&](int64_t j, int count) INFINI_OPS_INLINE_LAMBDA {
    const int beyond = 2 * count - kLanes;
    const Vector low = rounded(2 * j, beyond > 0 ? kLanes : 2 * count);
    const Vector high = beyond > 0 ? rounded(2 * j + kLanes, beyond) : Vector{};
    const auto [gates, ups] = Unzip(low, high);
    return ApplyGate(gate, gates, ups);
  });
}

// The sums are the bits of int32s, and the factors' scales are still to be applied.
template <typename T>
void WriteInt8Row(const Product::Args& args, const RowOfSums& row) {
  const ScaleAndAdd<T> finish(args.epilogue, row, row.column);
  const float* const sums = row.sums;
  const float scale_a = args.a.scales.At(row.group, row.row);
  const int64_t scale_stride = args.b.scales.line_stride;
  const float* const scales_b = args.b.scales.AddressOf(row.group, row.column);
  StoreRow<T>(args.out, row, [&](int64_t j, int count) INFINI_OPS_INLINE_LAMBDA {
    const auto exact = BitCast<IntVector>(LoadPartial(sums + j, count));
    const Vector scale_b = LoadStrided(scales_b + j * scale_stride, scale_stride, count);
    return finish(__builtin_convertvector(exact, Vector) * scale_b * scale_a, j, count);
  });
}

#undef INFINI_OPS_INLINE_LAMBDA

inline RowWriter RowWriterFor(const Product::Args& args) {
  if (args.a.dtype == DataType::kInt8) {
    return DispatchHalfFloat(args.dtype,
                             [](auto zero) -> RowWriter { return WriteInt8Row<decltype(zero)>; });
  }
  return DispatchFloat(args.dtype, [&](auto zero) -> RowWriter {
    using T = decltype(zero);
    if (args.epilogue.is_gated) {
      return args.epilogue.gate.is_interleaved ? WriteInterleavedRow<T> : WriteGatedRow<T>;
    }
    return args.has_float32_output ? WritePlainRow<T, float> : WritePlainRow<T>;
  });
}

// The rows from `first` on, which belong to no ragged group.
inline void WriteZeros(const Product::Args& args, int64_t first) {
  DispatchFloat(args.OutDataType(), [&](auto zero) {
    const int64_t columns = args.OutColumns();
    ParallelFor(args.m - first, GrainFor(columns), [&](int64_t begin, int64_t end) {
      for (int64_t row = first + begin; row < first + end; ++row) {
        for (int64_t j = 0; j < columns; ++j) *args.out.At<decltype(zero)>(0, row, j) = zero;
      }
    });
  });
}

}  // namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL
