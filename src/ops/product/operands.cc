#include "ops/product/operands.h"

#include "core/views.h"

namespace infini::ops {
namespace {

constexpr std::int64_t kScaleBlock = FactorScales::kBlock;

}  // namespace

MatrixView ViewOf(const Tensor& matrices) {
  return {.data = matrices.data(),
          .group_stride = matrices.ndim() == 3 ? UsedStride(matrices, 0) : 0,
          .row_stride = matrices.stride(-2),
          .column_stride = matrices.stride(-1)};
}

ProductFactor FactorOf(const Tensor& matrices) {
  return {ViewOf(matrices), matrices.dtype(), {}, {}};
}

Epilogue BiasEpilogue(const std::optional<Tensor>& bias) {
  Epilogue epilogue;
  if (!bias || bias->numel() == 0) return epilogue;
  epilogue.beta = 1;
  epilogue.addend = {.data = bias->data(),
                     .group_stride = bias->ndim() == 2 ? UsedStride(*bias, 0) : 0,
                     .column_stride = bias->stride(-1)};
  return epilogue;
}

Groups RaggedGroups(const Tensor& offs, std::int64_t count) {
  RequireIndices("offs", offs);
  Require(offs.ndim() == 1 && Dim(offs, 0) == count, "offs must have shape [", count,
          "], one end for each expert, got ", offs.shape());
  return {.count = count,
          .is_ragged = true,
          .end_dtype = offs.dtype(),
          .ends = offs.data(),
          .end_stride = offs.stride(0)};
}

FactorScales ScalesOfA(const Tensor& scale_a, const Tensor& a) {
  RequireDataType("scale_a", scale_a, {DataType::kFloat32});
  FactorScales scales{.data = DataAs<const float>(scale_a)};
  if (scale_a.numel() == 1) return scales;
  const std::int64_t m = Dim(a, 0), depth_blocks = CeilDiv(Dim(a, 1), kScaleBlock);
  Require(
      scale_a.ndim() == 2 && IsOneOr(Dim(scale_a, 0), m) && IsOneOr(Dim(scale_a, 1), depth_blocks),
      "scale_a must have one element or shape [1 or ", m, ", 1 or ", depth_blocks, "], got ",
      scale_a.shape());
  scales.line_stride = UsedStride(scale_a, 0);
  scales.depth_stride = UsedStride(scale_a, 1);
  return scales;
}

FactorScales ScalesOfB(const Tensor& scale_b, const Tensor& b) {
  RequireDataType("scale_b", scale_b, {DataType::kFloat32});
  FactorScales scales{.data = DataAs<const float>(scale_b)};
  if (scale_b.numel() == 1) return scales;
  const bool has_experts = b.ndim() == 3;
  if (has_experts && scale_b.ndim() > 0 && scale_b.size(0) == b.size(0)) {
    scales.group_stride = UsedStride(scale_b, 0);
    if (scale_b.numel() == b.size(0)) return scales;
  }
  const std::int64_t n = Dim(b, -1), line_blocks = CeilDiv(n, kScaleBlock);
  const std::int64_t depth_blocks = CeilDiv(Dim(b, -2), kScaleBlock);
  if (scale_b.ndim() != b.ndim() || (has_experts && scale_b.size(0) != b.size(0)) ||
      !IsOneOr(Dim(scale_b, -2), depth_blocks) ||
      (!IsOneOr(Dim(scale_b, -1), n) && Dim(scale_b, -1) != line_blocks)) {
    Fail(Error::Kind::kArgument, "scale_b must have one element or shape [",
         has_experts ? Join({b.size(0), ", "}) : "", "1 or ", depth_blocks, ", 1 or ", n, " or ",
         line_blocks, "], got ", scale_b.shape());
  }
  scales.line_stride = UsedStride(scale_b, -1);
  scales.depth_stride = UsedStride(scale_b, -2);
  scales.has_line_blocks = Dim(scale_b, -1) != n;
  return scales;
}

PackedMatrices PackedMatricesOf(const Tensor& packed, std::string_view format, std::int64_t k,
                                std::string_view name) {
  RequireDataType(name, packed, {DataType::kUInt8});
  Require(packed.ndim() == 2 || packed.ndim() == 3, name,
          " must have shape [N, row_size] or [E, N, row_size], got ", packed.shape());
  const std::int64_t n = Dim(packed, -2);
  const PackedMatrices matrices{.data = packed.data(),
                                .count = packed.ndim() == 3 ? Dim(packed, 0) : 1,
                                .stride_bytes = ViewOf(packed).group_stride,
                                .format = FormatNamed(format, n, k, packed.device().type())};
  const std::int64_t row_size = RowSizeOf(matrices.format);
  Require(Dim(packed, -1) == row_size, name, " must have rows of ", row_size, " bytes for a [", n,
          ", ", k, "] weight in format \"", format, "\", got ", packed.shape());
  if (matrices.count == 0) return matrices;
  Require(packed.stride(-1) == 1 && (n == 1 || packed.stride(-2) == row_size), name,
          " must be contiguous in its last two dimensions, got strides ", packed.strides());
  const auto address = reinterpret_cast<std::uintptr_t>(packed.data());
  Require((address | static_cast<std::uintptr_t>(matrices.stride_bytes)) % kPackedAlignment == 0,
          name, " must have each matrix at a multiple of ", kPackedAlignment,
          " bytes, got address ", address, " and strides ", packed.strides());
  return matrices;
}

}  // namespace infini::ops
