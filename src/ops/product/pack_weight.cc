#include "infini/ops/pack_weight.h"

#include "core/define.h"
#include "ops/product/operands.h"

namespace infini::ops {
namespace {

using Source = Checkpoint::Source;

Source SourceNamed(std::string_view source) {
  if (source == "plain") return Source::kPlain;
  if (source == "gptq") return Source::kGptq;
  if (source == "gptq_v2") return Source::kGptqV2;
  Require(source == "awq", R"(source must be "gptq", "gptq_v2", "awq" or "plain", got ")", source,
          "\"");
  return Source::kAwq;
}

struct StoredShapes {
  Tensor::Shape weight, scales, zeros;
};

StoredShapes ShapesOf(Source source, const PackedFormat& format) {
  constexpr Tensor::Size kPerWord = IntegerCheckpoint<4>::kPerWord;
  const Tensor::Size n = format.n, k = format.k, row_words = CeilDiv(n, kPerWord);
  const Tensor::Size groups = CeilDiv(format.k, format.group_size);
  switch (source) {
    case Source::kPlain:
      return {.weight = {n, k / kPerWord}, .scales = {n, groups}, .zeros = {row_words, groups}};
    case Source::kGptq:
    case Source::kGptqV2:
      return {.weight = {k / kPerWord, n}, .scales = {groups, n}, .zeros = {groups, row_words}};
    case Source::kAwq:
      return {.weight = {k, row_words}, .scales = {groups, n}, .zeros = {groups, row_words}};
  }
  return {};
}

RepackWeights::Args Checked(const PackWeight::Args& args) {
  const PackedMatrices packed = PackedMatricesOf(args.packed, args.format, args.k);
  const PackedFormat& format = packed.format;
  const auto stored = [&](const char* name, const std::optional<Tensor>& tensor, DataType dtype,
                          Tensor::Shape shape) {
    if (!tensor) {
      Fail(Error::Kind::kArgument, name, " must be given for format \"", args.format,
           "\", got None");
    }
    RequireDataType(name, *tensor, {dtype});
    if (args.packed.ndim() == 3) shape = {args.packed.size(0), shape[0], shape[1]};
    Require(tensor->shape() == shape, name, " must have shape ", shape, " for a [", format.n, ", ",
            format.k, "] weight from \"", args.source, "\" in format \"", args.format, "\", got ",
            tensor->shape());
    return ViewOf(*tensor);
  };

  Checkpoint checkpoint;
  checkpoint.source = SourceNamed(args.source);
  Require(checkpoint.source != Source::kAwq || format.has_zero_points,
          R"(format must end in _zp for source "awq", got ")", args.format, "\"");
  if (args.global_scale) {
    Fail(Error::Kind::kArgument, "global_scale must be None for format \"", args.format, "\", got ",
         *args.global_scale);
  }
  const StoredShapes shapes = ShapesOf(checkpoint.source, format);
  checkpoint.codes = stored("weight", args.weight, DataType::kInt32, shapes.weight);
  checkpoint.scales = stored("scales", args.scales, format.scale_dtype, shapes.scales);
  if (format.has_zero_points) {
    checkpoint.zero_points = stored("zeros", args.zeros, DataType::kInt32, shapes.zeros);
  }
  return {checkpoint, packed, Dim(args.packed, -1)};
}

}  // namespace

std::int64_t PackedRowSize(std::string_view format, std::int64_t n, std::int64_t k, Device device) {
  try {
    return RowSizeOf(FormatNamed(format, n, k, device.type()));
  } catch (const Error& error) {
    throw Error(error.kind(), Join({"packed_row_size: ", error.what()}));
  }
}

void PackWeight::Check(const Args& args) { Checked(args); }

void PackWeight::Lower(const Context& context, const Args& args) {
  Run<RepackWeights>(context, Checked(args));
}

INFINI_OPS_DEFINE(PackWeight, RepackWeights);

}  // namespace infini::ops
