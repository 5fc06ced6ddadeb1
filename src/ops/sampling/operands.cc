#include "ops/sampling/operands.h"

#include <utility>

#include "core/check.h"

namespace infini::ops::sampling {
namespace {

// One value on the host goes into the common settings, so that a GPU needs no copy of it.
bool IsHostScalar(const Column& column) { return column && column.on_host && column.stride == 0; }

}  // namespace

Logits LogitsOf(const Tensor& logits) {
  RequireAnyFloat("logits", logits);
  const bool has_rows = logits.ndim() == 2;
  return {.data = logits.data(),
          .dtype = logits.dtype(),
          .rows = has_rows ? Dim(logits, 0) : 1,
          .vocabulary = Dim(logits, -1),
          .row_stride = has_rows ? logits.stride(0) : 0,
          .token_stride = logits.stride(-1)};
}

void RequireVocabulary(std::string_view name, const Tensor& tensor, std::int64_t batch) {
  const std::int64_t vocabulary = Dim(tensor, -1);
  Require((vocabulary > 0 || batch == 0) && vocabulary <= kMaxVocabulary, name, " must have 1 to ",
          kMaxVocabulary, " tokens in a row, got shape ", tensor.shape());
}

Logits LogitsToSearch(const Tensor& logits, std::int64_t batch) {
  const Logits described = LogitsOf(logits);
  RequireVocabulary("logits", logits, batch);
  return described;
}

Column ColumnOf(std::string_view name, const Tensor& tensor, std::int64_t batch) {
  Require(tensor.ndim() == 1 && (Dim(tensor, 0) == 1 || Dim(tensor, 0) == batch), name,
          " must have shape [1] or [", batch, "], got ", tensor.shape());
  return {tensor.data(), Dim(tensor, 0) == 1 ? 0 : tensor.stride(0), tensor.dtype(),
          tensor.device().type() == Device::Type::kCpu};
}

Column FloatColumnOf(std::string_view name, const std::optional<Tensor>& tensor,
                     std::int64_t batch) {
  if (!tensor) return {};
  RequireAnyFloat(name, *tensor);
  return ColumnOf(name, *tensor, batch);
}

Column IndicesOf(std::string_view name, const std::optional<Tensor>& tensor,
                 std::string_view source_name, const Tensor& source) {
  if (!tensor) return {};
  RequireIndices(name, *tensor);
  RequireShape(name, *tensor, {source.size(0)}, source_name, source);
  return ColumnOf(name, *tensor, Dim(source, 0));
}

Filters FiltersOf(const Arguments& arguments, std::int64_t batch, std::string_view k_name,
                  std::string_view p_name) {
  Filters filters;
  if (const std::optional<Tensor> k = arguments[k_name]) {
    RequireIndices(k_name, *k);
    filters.k = ColumnOf(k_name, *k, batch);
  }
  filters.p = FloatColumnOf(p_name, arguments[p_name], batch);
  filters.min_p = FloatColumnOf("min_p", arguments["min_p"], batch);
  filters.temperature = FloatColumnOf("temperature", arguments["temperature"], batch);
  if (batch > 0 && IsHostScalar(filters.k)) {
    filters.common.k = std::exchange(filters.k, {}).Integer(0);
  }
  if (batch > 0 && IsHostScalar(filters.p)) filters.common.p = std::exchange(filters.p, {}).Part(0);
  return filters;
}

RandomStream StreamOf(const Tensor& seed, const Tensor& offset, std::int64_t batch) {
  RequireDataType("seed", seed, {DataType::kInt64});
  RequireDataType("offset", offset, {DataType::kInt64});
  return {.seed = ColumnOf("seed", seed, batch),
          .offset = ColumnOf("offset", offset, batch),
          .seed_per_row = seed.size(0) != 1};
}

Features FeaturesOf(const Filters& filters) {
  Features features;
  for (const Column* column : {&filters.k, &filters.p, &filters.min_p, &filters.temperature}) {
    if (!*column) continue;
    features.Add(column->dtype == DataType::kFloat64 ? Features(Feature::kDoubleSettings)
                                                     : Features(column->dtype));
  }
  switch (filters.common.filter) {
    case Filter::kTopKFirst:
      break;
    case Filter::kJoint:
      features.Add(Feature::kJointFilter);
      break;
    case Filter::kClipped:
      features.Add(Feature::kClippedFilter);
      break;
  }
  return features.AddIf(filters.HasTopK(), Feature::kTopK)
      .AddIf(filters.HasTopP(), Feature::kTopP)
      .AddIf(static_cast<bool>(filters.min_p), Feature::kMinP)
      .AddIf(filters.temperature || filters.common.temperature != 1, Feature::kTemperature);
}

}  // namespace infini::ops::sampling
