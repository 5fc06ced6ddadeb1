#pragma once

// Checks of the tensors that several product operators take, and their form in the primitives.

#include <optional>
#include <string_view>

#include "core/check.h"
#include "primitives/product/packed_weights.h"
#include "primitives/product/product.h"

namespace infini::ops {

// A stride that is never used becomes 0, which repeats the one element.
inline std::int64_t UsedStride(const Tensor& tensor, Tensor::Index dim) {
  return tensor.size(dim) > 1 ? tensor.stride(dim) : 0;
}

inline bool IsOneOr(std::int64_t size, std::int64_t other) { return size == 1 || size == other; }

// Of a tensor `[rows, columns]` or `[groups, rows, columns]`.
MatrixView ViewOf(const Tensor& matrices);
ProductFactor FactorOf(const Tensor& matrices);

// An epilogue that adds `bias`, which is `[N]` or `[groups, N]`, if there is one.
Epilogue BiasEpilogue(const std::optional<Tensor>& bias);

// Checks `offs`, the running ends of `count` groups.
Groups RaggedGroups(const Tensor& offs, std::int64_t count);

// Checks the scales of the fp8 factors `a` `[M, K]` and `b` `[K, N]` or `[E, K, N]`.
FactorScales ScalesOfA(const Tensor& scale_a, const Tensor& a);
FactorScales ScalesOfB(const Tensor& scale_b, const Tensor& b);

// Checks `packed`, the argument `name`, as weights of depth `k` in `format`.
PackedMatrices PackedMatricesOf(const Tensor& packed, std::string_view format, std::int64_t k,
                                std::string_view name = "packed");

}  // namespace infini::ops
