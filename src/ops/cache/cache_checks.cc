#include "ops/cache/cache_checks.h"

#include "core/check.h"

namespace infini::ops {

std::optional<DataType> Float8Format(std::string_view kv_cache_dtype) {
  if (kv_cache_dtype == "auto") return std::nullopt;
  if (kv_cache_dtype == "fp8" || kv_cache_dtype == "fp8_e4m3") return DataType::kFloat8E4M3;
  Require(kv_cache_dtype == "fp8_e5m2",
          "kv_cache_dtype must be 'auto', 'fp8', 'fp8_e4m3' or 'fp8_e5m2', got '", kv_cache_dtype,
          "'");
  return DataType::kFloat8E5M2;
}

void RequireCacheScale(std::string_view name, const std::optional<Tensor>& given,
                       Tensor::Size heads) {
  Require(given.has_value(), name, " must be given for an fp8 cache, got None");
  const Tensor& scale = *given;
  RequireDataType(name, scale, {DataType::kFloat32});
  if (scale.numel() == 1) return;
  Require(heads != 1, name, " must have one element, got ", scale.shape());
  Require(scale.shape() == Tensor::Shape{heads}, name, " must have one element or shape [", heads,
          "], got ", scale.shape());
}

Tensor ScalePerHead(const Tensor& scale, Tensor::Size heads) {
  return {scale.address(),
          {heads},
          scale.dtype(),
          scale.device(),
          {scale.numel() == 1 ? 0 : scale.stride(0)}};
}

void RequireSlotMapping(const Tensor& slot_mapping, Named tokens) {
  RequireIndices("slot_mapping", slot_mapping);
  RequireRank("slot_mapping", slot_mapping, 1);
  Require(slot_mapping.size(0) <= tokens.tensor.size(0), "slot_mapping must have at most ",
          tokens.tensor.size(0), " slots to match ", tokens.name, " ", tokens.tensor.shape(),
          ", got ", slot_mapping.shape());
}

Tensor LatentCacheOf(const Tensor& kv_cache, std::string_view kv_cache_dtype,
                     const std::optional<Tensor>& scale, Named tokens) {
  RequireFloat(tokens.name, tokens.tensor);
  RequireRank("kv_cache", kv_cache, 3);
  const std::optional<DataType> format = Float8Format(kv_cache_dtype);
  if (!format) {
    RequireSameDataType("kv_cache", kv_cache, tokens.name, tokens.tensor);
    return kv_cache;
  }
  RequireDataType("kv_cache", kv_cache, {DataType::kUInt8, *format});
  RequireCacheScale("scale", scale, 1);
  return {kv_cache.address(), kv_cache.shape(), *format, kv_cache.device(), kv_cache.strides()};
}

}  // namespace infini::ops
