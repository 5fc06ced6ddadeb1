#include "ops/quantization.h"

#include <algorithm>

#include "core/kernel.h"
#include "core/strided.h"
#include "primitives/elementwise/elementwise.h"

namespace infini::ops {
namespace {

Tensor::Shape WithColumns(Tensor::Shape shape, Tensor::Size columns) {
  shape.back() = columns;
  return shape;
}

Tensor::Size GroupsOf(const Tensor& out) {
  return CeilDiv<Tensor::Size>(out.size(-1), Quantizer::kGroupSize);
}

std::optional<Granularity> GranularityOf(const Tensor& scales, const Tensor& out) {
  if (scales.numel() == 1) {
    // The tensor's one row is a token, which kernels finish in one pass.
    return out.numel() == out.size(-1) ? Granularity::kToken : Granularity::kTensor;
  }
  if (scales.shape() == WithColumns(out.shape(), 1)) return Granularity::kToken;
  if (scales.shape() == WithColumns(out.shape(), GroupsOf(out))) return Granularity::kGroup;
  return std::nullopt;
}

}  // namespace

void QuantizedOutput::Check() const {
  RequireDataType("out", out, {DataType::kFloat8E4M3, DataType::kInt8});
  Require(scale.has_value() != scale_out.has_value(),
          "exactly one of scale (static) and scale_out (dynamic) must be given, got ",
          scale ? "both" : "neither");
  const char* const name = scale ? "scale" : "scale_out";
  const Tensor& scales = scale ? *scale : *scale_out;
  RequireDataType(name, scales, {DataType::kFloat32});
  if (!GranularityOf(scales, out)) {
    Fail(Error::Kind::kArgument, name, " must have one element, or shape ",
         WithColumns(out.shape(), 1), " or ", WithColumns(out.shape(), GroupsOf(out)),
         " to match out ", out.shape(), ", got ", scales.shape());
  }
  if (!scale_ub) return;
  RequireDataType("scale_ub", *scale_ub, {DataType::kFloat32});
  Require(scale_ub->numel() == 1, "scale_ub must have one element, got ", scale_ub->shape());
}

void QuantizedOutput::RequireScalesWithinRows() const {
  if (!scale_out || GranularityOf(*scale_out, out) != Granularity::kTensor) return;
  Fail(Error::Kind::kArgument, "scale_out must have shape ", WithColumns(out.shape(), 1), " or ",
       WithColumns(out.shape(), GroupsOf(out)), ", got ", scale_out->shape(),
       "; only scaled_quant finds one scale for a whole tensor");
}

Quantization QuantizedOutput::Lowered() const {
  const Tensor& scales = scale ? *scale : *scale_out;
  const Granularity granularity = GranularityOf(scales, out).value();
  const Quantizer quantizer{
      .granularity = granularity,
      .is_int8 = out.dtype() == DataType::kInt8,
      .is_dynamic = scale_out.has_value(),
      .use_ue8m0 = use_ue8m0,
      .bound = scale_ub ? DataAs<const float>(*scale_ub) : nullptr,
      .scale_stride = granularity == Granularity::kGroup ? scales.stride(-1) : 0};
  if (scales.numel() != 1) return {quantizer, scales};
  Tensor::Strides repeated = out.strides();
  std::fill(repeated.begin(), repeated.end(), 0);
  return {quantizer, Tensor(scales.address(), WithColumns(out.shape(), 1), scales.dtype(),
                            scales.device(), repeated)};
}

void QuantizedOutput::FillScalesOfNothing(const Context& context) const {
  if (!scale_out || scale_out->numel() == 0) return;
  Run<FillElements>(context, {detail::ToScalar(Lowered().quantizer.ScaleFor(0, 0)), *scale_out});
}

}  // namespace infini::ops
