#include "infini/ops/dequantize.h"

#include "core/define.h"
#include "ops/product/operands.h"

namespace infini::ops {

void Dequantize::Check(const Args& args) {
  const auto& [packed, indices, format, out] = args;
  RequireFloat("out", out);
  RequireRankAtLeast("out", out, 1);
  PackedMatricesOf(packed, format, Dim(out, -1));
  Tensor::Shape shape = packed.shape();
  shape.pop_back();
  if (indices) {
    RequireIndices("indices", *indices);
    Require(packed.ndim() == 2, "indices must be None for experts, got ", *indices, " with packed ",
            packed.shape());
    Require(indices->ndim() < kMaxRank, "indices must have fewer than ", kMaxRank,
            " dimensions, got ", indices->shape());
    shape = indices->shape();
  }
  shape.push_back(out.size(-1));
  RequireShape("out", out, shape, indices ? "indices" : "packed", indices.value_or(packed));
}

void Dequantize::Lower(const Context& context, const Args& args) {
  const auto& [packed, indices, format, out] = args;
  Run<DecodeRows>(context, {PackedMatricesOf(packed, format, Dim(out, -1)),
                            indices ? &*indices : nullptr, out});
}

INFINI_OPS_DEFINE(Dequantize, DecodeRows);

}  // namespace infini::ops
