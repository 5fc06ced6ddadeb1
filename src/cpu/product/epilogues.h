// Each product primitive, as a method followed by what turns its sums into outputs.

#pragma once

#include <cstdint>

#include "cpu/product/driver.h"
#include "primitives/product/matrix_product.h"

namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL {

// GCC takes these for too large, and a call for each vector costs 6% at a depth of 576.
#define INFINI_OPS_INLINE_LAMBDA __attribute__((always_inline))

// `alpha * sums + beta * addend` for `count` outputs, from `offset` columns into `row`.
template <typename T>
INFINI_OPS_SIMD_INLINE Vector ScaleAndAdd(const MatrixProduct::Args& args, const RowOfSums& row,
                                          const float* sums, int64_t offset, int count) {
  const Vector scaled = LoadPartial(sums, count) * args.alpha;
  if (args.addend.data == nullptr) return scaled;
  const T* addend = args.addend.At<T>(row.batch, row.row, row.column + offset);
  return Fma(LoadStrided(addend, args.addend.column_stride, count), Broadcast(args.beta), scaled);
}

template <typename T>
void RunMatrixProduct(const Method& method, const MatrixProduct::Args& shared) {
  RunProduct<T, 1>(method, {shared.batch, shared.m, shared.n, shared.k}, shared.a, shared.b,
                   [&](const RowOfSums row) {
                     const MatrixProduct::Args args = shared;  // A copy that stores cannot alias.
                     T* out = args.out.At<T>(row.batch, row.row, row.column);
                     const int64_t stride = args.out.column_stride;
                     ForEachVector(row.count, [&](int64_t j, int count) INFINI_OPS_INLINE_LAMBDA {
                       StoreStrided(out + j * stride, stride,
                                    ScaleAndAdd<T>(args, row, row.sums + j, j, count), count);
                     });
                   });
}

template <typename T>
void RunGatedProduct(const Method& method, const MatrixProduct::Args& shared) {
  RunProduct<T, 2>(
      method, {shared.batch, shared.m, shared.n / 2, shared.k}, shared.a, shared.b,
      [&](const RowOfSums row) {
        const MatrixProduct::Args args = shared;  // A copy that stores cannot alias.
        T* out = args.out.At<T>(row.batch, row.row, row.column);
        const int64_t stride = args.out.column_stride;
        ForEachVector(row.count, [&](int64_t j, int count) INFINI_OPS_INLINE_LAMBDA {
          const float* sums = row.sums + j;
          const Vector gate = RoundTo<T>(ScaleAndAdd<T>(args, row, sums, j, count));
          const Vector up =
              RoundTo<T>(ScaleAndAdd<T>(args, row, sums + row.part_stride, args.n / 2 + j, count));
          StoreStrided(out + j * stride, stride, gate / (1.0F + Exp(-gate)) * up, count);
        });
      });
}

template <typename T>
void WriteScaledInt8Row(const ScaledInt8Product::Args args, const RowOfSums row) {
  const float scale_a = *args.scale_a.At<float>(0, row.row, 0);
  ForEachVector(row.count, [&](int64_t j, int count) INFINI_OPS_INLINE_LAMBDA {
    const int64_t column = row.column + j;
    const auto sums = BitCast<IntVector>(LoadPartial(row.sums + j, count));
    const Vector scale_b =
        LoadStrided(args.scale_b.At<float>(0, 0, column), args.scale_b.column_stride, count);
    Vector result = __builtin_convertvector(sums, Vector) * scale_b * scale_a;
    if (args.bias.data != nullptr) {
      result += LoadStrided(args.bias.At<T>(0, 0, column), args.bias.column_stride, count);
    }
    StoreStrided(args.out.At<T>(0, row.row, column), args.out.column_stride, result, count);
  });
}

inline void RunScaledInt8Product(const Method& method, const ScaledInt8Product::Args& args) {
  const auto write =
      args.dtype == DataType::kFloat16 ? WriteScaledInt8Row<Half> : WriteScaledInt8Row<BFloat16>;
  RunProduct<int8_t, 1>(method, {1, args.m, args.n, args.k}, args.a, args.b,
                        [&](const RowOfSums& row) { write(args, row); });
}

#undef INFINI_OPS_INLINE_LAMBDA

}  // namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL
