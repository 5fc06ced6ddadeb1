#include "infini/ops/quantize_weight.h"

#include "core/define.h"
#include "ops/product/operands.h"

namespace infini::ops {

void QuantizeWeight::Check(const Args& args) {
  const auto& [weight, format, packed] = args;
  RequireFloat("weight", weight);
  Require(weight.ndim() == 2 || weight.ndim() == 3,
          "weight must have shape [N, K] or [E, N, K], got ", weight.shape());
  const PackedFormat parsed =
      FormatNamed(format, Dim(weight, -2), Dim(weight, -1), packed.device().type());
  const PackedLayout layout = parsed.layout;
  Require(layout == PackedLayout::kInt4 || layout == PackedLayout::kInt8 ||
              layout == PackedLayout::kFp8 || layout == PackedLayout::kFp8Blocks,
          "format must be an int4 or int8 one, fp8, fp8_g128, q8_0 or q4_0, got \"", format, "\"");
  Tensor::Shape shape = weight.shape();
  shape.back() = RowSizeOf(parsed);
  RequireShape("packed", packed, shape, "weight", weight);
  PackedMatricesOf(packed, format, parsed.k);
}

void QuantizeWeight::Lower(const Context& context, const Args& args) {
  const auto& [weight, format, packed] = args;
  Checkpoint checkpoint;
  checkpoint.source = Checkpoint::Source::kFloats;
  checkpoint.weight_dtype = weight.dtype();
  checkpoint.weight = ViewOf(weight);
  Run<RepackWeights>(context, {checkpoint, PackedMatricesOf(packed, format, Dim(weight, -1)),
                               Dim(packed, -2) * Dim(packed, -1)});
}

INFINI_OPS_DEFINE(QuantizeWeight, RepackWeights);

}  // namespace infini::ops
