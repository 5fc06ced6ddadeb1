#pragma once

// The primitive behind every matrix product: a format, times a grouping, times an epilogue.

#include <cstdint>
#include <string_view>

#include "core/features.h"
#include "primitives/activation.h"
#include "primitives/product/factor.h"
#include "primitives/product/groups.h"

namespace infini::ops {

// What turns a sum into an output: `y = alpha * sum + beta * addend`, rounded once. A gate then
// makes one output of two such columns, so that `out` has only `n / 2`.
struct Epilogue {
  float alpha = 1;
  float beta = 0;
  MatrixView addend;  // [m, n]. Null exactly when `beta` is 0. A bias has `row_stride` 0.
  bool has_float32_addend = false;  // Though the product's `dtype` is not fp32.
  bool is_gated = false;
  Gate gate;
};

// `out = epilogue(a @ b)` for each group, summed in fp32, or exactly for int8.
//
// A kernel may rely on the following:
// - `m` and `n` are positive. `k` may be 0, and then `a` and `b` may be null.
// - `out` overlaps neither `a` nor `b`. The addend is disjoint from `out`, or exactly `out`.
// - Unless `b` is packed, both factors have one dtype. If that is a float dtype, it is `dtype`.
// - With ragged groups, the `group_stride` of `a` and `out` is 0. With one group, all are.
// - A plain float product whose `out` is dense only along its columns, or has one column, arrives
//   as the transposed problem.
// - In a plain or gated float product, the stride of a dimension of size 1 is the one that a dense
//   `linear` would have: `a`, the addend and `out` row-major, `b` column-major.
struct Product {
  static constexpr std::string_view kName = "product";

  // The longest sum of products of two int8 that cannot overflow an int32.
  static constexpr int64_t kMaxInt8Depth = (int64_t{1} << 17) - 1;

  enum class Feature : std::int8_t {
    kBatch,
    kRaggedGroups,
    kGatheredRows,  // Through `Groups::sources`.
    kDepthScales,   // A factor's scale changes along the sum, so it cannot wait for the epilogue.
    kInterleavedGate,
    kFloat32Output,
    kPermutedColumns,  // Of packed weights: see `PackedFormat::is_permuted`.
    kFloat32Addend,
  };

  struct Args {
    int64_t m = 0;
    int64_t n = 0;
    int64_t k = 0;
    DataType dtype = DataType::kFloat32;  // Of the addend and `out`: fp16, bf16 or fp32.
    bool has_float32_output = false;      // `out` is fp32 though `dtype` is not. Never with a gate.
    MatrixView out;                       // [m, OutColumns()]
    Epilogue epilogue;
    Groups groups;
    ProductFactor a;  // [m, k]
    ProductFactor b;  // [k, n]. A weight `[n, k]` has `row_stride` 1 and `column_stride` k.
    // With packed weights, `a` may be rounded to int8, with a scale for at most 256 values.
    bool may_quantize_input = false;

    INFINI_OPS_HOST_DEVICE int64_t OutColumns() const { return epilogue.is_gated ? n / 2 : n; }
    DataType OutDataType() const { return has_float32_output ? DataType::kFloat32 : dtype; }
    INFINI_OPS_HOST_DEVICE DataType AddendDataType() const {
      return epilogue.has_float32_addend ? DataType::kFloat32 : dtype;
    }

    // Column `j` of a gated `out` is made of columns `j * GateStep()` and that plus `UpOffset()`.
    int64_t GateStep() const { return epilogue.gate.is_interleaved ? 2 : 1; }
    int64_t UpOffset() const { return epilogue.gate.is_interleaved ? 1 : n / 2; }

    INFINI_OPS_HOST_DEVICE FactorLines RowsOfA() const {
      return {a, a.row_stride, a.column_stride, k};
    }
    INFINI_OPS_HOST_DEVICE FactorLines ColumnsOfB() const {
      return {b, b.column_stride, b.row_stride, k};
    }
  };
};

inline Features FeaturesOf(const Product::Args& args) {
  using Feature = Product::Feature;
  const Epilogue& epilogue = args.epilogue;
  return Features(args.a.dtype)
      .AddIf(args.dtype == DataType::kFloat32, args.dtype)
      .AddIf(static_cast<bool>(args.b.format), args.b.format.layout)
      .AddIf(args.b.format.is_permuted, Feature::kPermutedColumns)
      .AddIf(!args.groups.is_ragged && args.groups.count > 1, Feature::kBatch)
      .AddIf(args.groups.is_ragged, Feature::kRaggedGroups)
      .AddIf(args.groups.sources != nullptr, Feature::kGatheredRows)
      .AddIf((args.a.scales.depth_stride | args.b.scales.depth_stride) != 0, Feature::kDepthScales)
      .AddIf(epilogue.is_gated, epilogue.gate.activation)
      .AddIf(epilogue.gate.is_interleaved, Feature::kInterleavedGate)
      .AddIf(epilogue.has_float32_addend, Feature::kFloat32Addend)
      .AddIf(args.has_float32_output, Feature::kFloat32Output);
}

// Throws on a bad end of a group, or a foreign tag. Both must be in host memory.
void RequireValidIndices(const Product::Args& args);

// What a kernel supports by reading its factors through `FactorLines::Decode`.
inline constexpr Features kDecodedFactors(kVisitedLayouts, DataType::kFloat8E4M3,
                                          Product::Feature::kDepthScales);

// What it supports by taking its rows from `Groups::Tile`.
inline constexpr Features kTiledGroups(Product::Feature::kBatch, Product::Feature::kRaggedGroups);

}  // namespace infini::ops
