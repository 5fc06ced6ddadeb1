#pragma once

// What a vendor's operator library must do. Every call is queued on the call's stream. No tensor
// is empty, has 2^31 elements or overlaps an output, and all are contiguous unless stated.

#include <cstddef>

#include "composed/call.h"
#include "primitives/elementwise/elementwise.h"

namespace infini::ops::composed::vendor {

inline constexpr std::size_t kMostDimensions = 8;

// One shape and one of uint8, fp16, fp32 and int64, with any strides that are not negative.
void Copy(Call& call, const Tensor& input, const Tensor& out);

// Vectors. It must take fp32 to and from fp16 and bf16.
bool CanCast(DataType from, DataType to);
void Cast(Call& call, const Tensor& input, const Tensor& out);

// Vectors of one dtype: fp16, bf16 or fp32.
void Add(Call& call, const Tensor& input, const Tensor& other, float alpha, const Tensor& out);
void Multiply(Call& call, const Tensor& input, const Tensor& other, const Tensor& out);

// fp32 vectors, and one of `kActivations`.
inline constexpr Features kActivations(Activation::kRelu, Activation::kSigmoid, Activation::kSilu,
                                       Activation::kGelu, Activation::kGeluTanh);
void Activate(Call& call, Activation activation, const Tensor& input, const Tensor& out);

// `[B, M, K] @ [B, K, N]`, summed in fp32. `b` may also be the transpose of a contiguous tensor.
void MultiplyMatrices(Call& call, const Tensor& a, const Tensor& b, const Tensor& out);

// Over the rows of a matrix; the softmax in fp32.
void RmsNorm(Call& call, const Tensor& input, const Tensor& weight, float eps, const Tensor& out);
void Softmax(Call& call, const Tensor& input, const Tensor& out);

// `ids` is an int32 vector, all in range.
void GatherRows(Call& call, const Tensor& weight, const Tensor& ids, const Tensor& out);

}  // namespace infini::ops::composed::vendor
