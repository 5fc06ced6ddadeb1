#include "infini/ops/pack_weight.h"

#include <initializer_list>
#include <utility>

#include "core/define.h"
#include "ops/product/operands.h"
#include "primitives/product/formats/gguf.h"

namespace infini::ops {
namespace {

using Source = Checkpoint::Source;
using Sizes = std::initializer_list<int64_t>;

MatrixView Transposed(MatrixView view) {
  std::swap(view.row_stride, view.column_stride);
  return view;
}

// Checks the tensors of a call against its format and source.
class CheckedCall {
 public:
  explicit CheckedCall(const PackWeight::Args& args)
      : args_(args), packed_(PackedMatricesOf(args.packed, args.format, args.k)) {}

  RepackWeights::Args Lowered() const {
    return {CheckpointOf(), packed_, n_ * Dim(args_.packed, -1)};
  }

 private:
  Checkpoint CheckpointOf() const {
    const PackedLayout layout = format_.layout;
    if (layout != PackedLayout::kNvFp4) RequireNone("global_scale", args_.global_scale);
    if (!format_.is_gguf && (layout == PackedLayout::kInt4 || layout == PackedLayout::kInt8)) {
      return Integers(layout == PackedLayout::kInt4 ? 4 : 8);
    }
    RequireNone("zeros", args_.zeros);
    RequireNone("g_idx", args_.g_idx);
    const bool has_both = layout == PackedLayout::kMxFp4;
    if (args_.source == "gguf" && (format_.is_gguf || has_both)) return GgufBlocks();
    if (format_.is_gguf) FailOnSource(R"("gguf")");
    if (args_.source != "plain") FailOnSource(has_both ? R"("plain" or "gguf")" : R"("plain")");
    return layout == PackedLayout::kMxFp4 || layout == PackedLayout::kNvFp4 ? Fp4() : Fp8();
  }

  Source IntegerSource(int bits) const {
    if (args_.source == "plain") return Source::kPlain;
    if (args_.source == "gptq") return Source::kGptq;
    if (args_.source == "gptq_v2") return Source::kGptqV2;
    if (bits != 4) FailOnSource(R"("gptq", "gptq_v2" or "plain")");
    if (args_.source != "awq") FailOnSource(R"("gptq", "gptq_v2", "awq" or "plain")");
    Require(format_.has_zero_points, R"(format must have _zp for source "awq", got ")",
            args_.format, "\"");
    return Source::kAwq;
  }

  Checkpoint Integers(int bits) const {
    Checkpoint checkpoint;
    checkpoint.source = IntegerSource(bits);
    // GPTQ and AWQ store every matrix transposed.
    const auto stored = [&](const char* name, const std::optional<Tensor>& tensor, DataType dtype,
                            int64_t rows, int64_t columns) {
      if (checkpoint.source == Source::kPlain) return Matrix(name, tensor, dtype, rows, columns);
      return Transposed(Matrix(name, tensor, dtype, /*height=*/columns, /*width=*/rows));
    };
    const int64_t per_word = 32 / bits, row_words = CeilDiv(n_, per_word);
    checkpoint.weight = checkpoint.source == Source::kAwq
                            ? stored("weight", args_.weight, DataType::kInt32, row_words, k_)
                            : stored("weight", args_.weight, DataType::kInt32, n_, k_ / per_word);
    checkpoint.scales = stored("scales", args_.scales, format_.scale_dtype, n_, groups_);
    if (format_.has_zero_points) {
      checkpoint.zero_points = stored("zeros", args_.zeros, DataType::kInt32, row_words, groups_);
    }
    if (format_.is_permuted) {
      const Tensor& g_idx = Given("g_idx", args_.g_idx, {DataType::kInt32});
      if (!HasShape(g_idx, {k_})) FailOnShape("g_idx", g_idx, Shaped({k_}));
      checkpoint.column_groups = {g_idx.data(), ExpertStride(g_idx), 0, g_idx.stride(-1)};
    }
    return checkpoint;
  }

  Checkpoint GgufBlocks() const {
    RequireNone("scales", args_.scales);
    const int64_t row_bytes = VisitTile(format_.layout, [&](auto tile) {
      using Type = gguf::Type<TypeOf<decltype(tile)>>;
      return k_ / Type::kWeights * Type::kBytes;
    });
    Checkpoint checkpoint;
    checkpoint.source = Source::kGguf;
    checkpoint.weight = Matrix("weight", args_.weight, DataType::kUInt8, n_, row_bytes);
    return checkpoint;
  }

  Checkpoint Fp4() const {
    const bool is_mx = format_.layout == PackedLayout::kMxFp4;
    Checkpoint checkpoint;
    checkpoint.weight = Matrix("weight", args_.weight, DataType::kUInt8, n_, k_ / 2);
    checkpoint.scales = Matrix("scales", args_.scales,
                               is_mx ? DataType::kUInt8 : DataType::kFloat8E4M3, n_, groups_);
    if (is_mx) return checkpoint;
    const Tensor& scale = Given("global_scale", args_.global_scale, {DataType::kFloat32});
    checkpoint.global_scales = RowScales("global_scale", scale, {n_});
    return checkpoint;
  }

  Checkpoint Fp8() const {
    Checkpoint checkpoint;
    checkpoint.weight = Matrix("weight", args_.weight, DataType::kFloat8E4M3, n_, k_);
    const Tensor& scales =
        Given("scales", args_.scales,
              {DataType::kFloat32, DataType::kFloat16, DataType::kBFloat16, DataType::kUInt8});
    checkpoint.scale_dtype = scales.dtype();
    if (format_.layout == PackedLayout::kFp8) {
      checkpoint.scales = RowScales("scales", scales, {n_, 1});
      return checkpoint;
    }
    const auto blocks = CeilDiv<int64_t>(n_, Checkpoint::kRowBlock);
    checkpoint.has_row_blocks = HasShape(scales, {blocks, groups_});
    if (!checkpoint.has_row_blocks && !HasShape(scales, {n_, groups_})) {
      FailOnShape("scales", scales, Shaped({blocks, groups_}), " or ", Shaped({n_, groups_}));
    }
    checkpoint.scales = ViewOf(scales);
    return checkpoint;
  }

  // One scale for a whole matrix, or `shape` with one for each row.
  MatrixView RowScales(const char* name, const Tensor& scales, Sizes shape) const {
    if (scales.numel() == 1) return {scales.data()};
    if (HasShape(scales, shape)) {
      return {scales.data(), ExpertStride(scales), scales.stride(has_experts_ ? 1 : 0)};
    }
    if (!has_experts_ || scales.size(0) != args_.packed.size(0) ||
        scales.numel() != scales.size(0)) {
      FailOnShape(name, scales, Shaped(shape), ", or one element for each matrix,");
    }
    return {scales.data(), scales.stride(0)};
  }

  MatrixView Matrix(const char* name, const std::optional<Tensor>& tensor, DataType dtype,
                    int64_t height, int64_t width) const {
    const Tensor& given = Given(name, tensor, {dtype});
    if (!HasShape(given, {height, width})) FailOnShape(name, given, Shaped({height, width}));
    return ViewOf(given);
  }

  const Tensor& Given(const char* name, const std::optional<Tensor>& tensor,
                      std::initializer_list<DataType> dtypes) const {
    if (!tensor) {
      Fail(Error::Kind::kArgument, name, " must be given for format \"", args_.format,
           "\", got None");
    }
    RequireDataType(name, *tensor, dtypes);
    return *tensor;
  }

  void RequireNone(const char* name, const std::optional<Tensor>& tensor) const {
    if (!tensor) return;
    Fail(Error::Kind::kArgument, name, " must be None for format \"", args_.format, "\" from \"",
         args_.source, "\", got ", *tensor);
  }

  // With the leading `E`, if there is one.
  Tensor::Shape Shaped(Sizes sizes) const {
    Tensor::Shape shape;
    if (has_experts_) shape.push_back(args_.packed.size(0));
    for (const int64_t size : sizes) shape.push_back(size);
    return shape;
  }

  bool HasShape(const Tensor& tensor, Sizes sizes) const { return tensor.shape() == Shaped(sizes); }

  int64_t ExpertStride(const Tensor& tensor) const { return has_experts_ ? tensor.stride(0) : 0; }

  template <typename... Expected>
  [[noreturn]] void FailOnShape(const char* name, const Tensor& tensor,
                                const Expected&... expected) const {
    Fail(Error::Kind::kArgument, name, " must have shape ", expected..., " for a [", n_, ", ", k_,
         "] weight from \"", args_.source, "\" in format \"", args_.format, "\", got ",
         tensor.shape());
  }

  [[noreturn]] void FailOnSource(const char* sources) const {
    Fail(Error::Kind::kArgument, "source must be ", sources, " for format \"", args_.format,
         "\", got \"", args_.source, "\"");
  }

  const PackWeight::Args& args_;
  const PackedMatrices packed_;
  const PackedFormat& format_ = packed_.format;
  const bool has_experts_ = args_.packed.ndim() == 3;
  const int64_t n_ = format_.n;
  const int64_t k_ = format_.k;
  const int64_t groups_ = CeilDiv(format_.k, format_.group_size);
};

}  // namespace

std::int64_t PackedRowSize(std::string_view format, std::int64_t n, std::int64_t k, Device device) {
  try {
    return RowSizeOf(FormatNamed(format, n, k, device.type()));
  } catch (const Error& error) {
    throw Error(error.kind(), Join({"packed_row_size: ", error.what()}));
  }
}

void PackWeight::Check(const Args& args) { CheckedCall(args).Lowered(); }

void PackWeight::Lower(const Context& context, const Args& args) {
  Run<RepackWeights>(context, CheckedCall(args).Lowered());
}

INFINI_OPS_DEFINE(PackWeight, RepackWeights);

}  // namespace infini::ops
