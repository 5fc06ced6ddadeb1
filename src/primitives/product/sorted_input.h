#pragma once

// A product with permuted weights is an ordinary one on a copy of `a` whose columns are sorted
// alike. So no kernel that multiplies needs to know of the permutation.

#include <cstdint>

#include "primitives/product/product.h"

namespace infini::ops {

// What a kernel supports by making that copy.
inline constexpr Features kSortedInputFeatures(kFloats, PackedLayout::kInt4, PackedLayout::kInt8,
                                               kTiledGroups, kGateActivations,
                                               Product::Feature::kInterleavedGate,
                                               Product::Feature::kFloat32Output,
                                               Product::Feature::kFloat32Addend,
                                               Product::Feature::kPermutedColumns);

class SortedInput {
 public:
  static int64_t BytesFor(const Product::Args& args) {
    const auto element_size = static_cast<int64_t>(kDataTypeToSize.at(args.dtype));
    return MatricesOf(args) * args.m * args.k * element_size;
  }

  SortedInput(const Product::Args& args, void* scratch)
      : args_(args), copy_{scratch, MatricesOf(args) == 1 ? 0 : args.m * args.k, args.k, 1} {}

  // The rows to copy, some of which may be empty.
  int64_t CountRows() const { return args_.groups.CountTiles(args_.m, 1); }

  INFINI_OPS_HOST_DEVICE RowTile Row(int64_t index) const {
    return args_.groups.Tile(index, args_.m, 1);
  }

  // Each expert has an order of its own.
  template <typename T>
  INFINI_OPS_HOST_DEVICE void Copy(const RowTile& row, int position) const {
    const ProductFactor& weights = args_.b;
    const int column = row.is_padding
                           ? position
                           : weights.format.ColumnAt(weights.At<char>(row.group, 0, 0), position);
    *copy_.At<T>(row.group, row.first_row, position) =
        *args_.a.At<const T>(row.group, row.first_row, column);
  }

  Product::Args OrdinaryProduct() const {
    Product::Args ordinary = args_;
    static_cast<MatrixView&>(ordinary.a) = copy_;
    ordinary.b.format.is_permuted = false;
    return ordinary;
  }

 private:
  static int64_t MatricesOf(const Product::Args& args) {
    return args.groups.is_ragged ? 1 : args.groups.count;
  }

  Product::Args args_;
  MatrixView copy_;
};

}  // namespace infini::ops
