#pragma once

// Checks the kinds of tensor that the sampling operators share, and describes them for kernels.

#include <cstdint>
#include <optional>
#include <string_view>

#include "core/arguments.h"
#include "primitives/sampling/sampling.h"

namespace infini::ops::sampling {

// Of rank 2, or a single row of rank 1. The caller checks which.
Logits LogitsOf(const Tensor& logits);

// `name` has rows in which a kernel can look for a token, unless the batch is empty.
void RequireVocabulary(std::string_view name, const Tensor& tensor, std::int64_t batch);

// `LogitsOf`, with `RequireVocabulary`.
Logits LogitsToSearch(const Tensor& logits, std::int64_t batch);

// Of shape `[1]` or `[batch]`.
Column ColumnOf(std::string_view name, const Tensor& tensor, std::int64_t batch);
Column FloatColumnOf(std::string_view name, const std::optional<Tensor>& tensor,
                     std::int64_t batch);

// One int32 or int64 for each row of `source`.
Column IndicesOf(std::string_view name, const std::optional<Tensor>& tensor,
                 std::string_view source_name, const Tensor& source);

// From the arguments for top-k and top-p, and `min_p` and `temperature` if the call has them.
Filters FiltersOf(const Arguments& arguments, std::int64_t batch, std::string_view k_name = "k",
                  std::string_view p_name = "p");

RandomStream StreamOf(const Tensor& seed, const Tensor& offset, std::int64_t batch);

}  // namespace infini::ops::sampling
