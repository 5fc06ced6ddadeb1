#pragma once

// The checks that the operators on a paged cache share: its format, scales and slots.

#include <optional>
#include <string_view>

#include "core/check.h"
#include "infini/ops/tensor.h"

namespace infini::ops {

// Nothing for "auto".
std::optional<DataType> Float8Format(std::string_view kv_cache_dtype);

// The scale of an fp8 cache: one fp32, or one for each of `heads`.
void RequireCacheScale(std::string_view name, const std::optional<Tensor>& given,
                       Tensor::Size heads);

// Such a scale as `[heads]`.
Tensor ScalePerHead(const Tensor& scale, Tensor::Size heads);

// A slot for each of the first rows of `tokens`.
void RequireSlotMapping(const Tensor& slot_mapping, Named tokens);

// Checks a latent cache `[N, P, C + R]` for floats like `tokens`. Gives it with the dtype of its
// format, even if it came as uint8.
Tensor LatentCacheOf(const Tensor& kv_cache, std::string_view kv_cache_dtype,
                     const std::optional<Tensor>& scale, Named tokens);

}  // namespace infini::ops
