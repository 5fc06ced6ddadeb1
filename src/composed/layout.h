#pragma once

// Between our strided tensors and the contiguous ones that a vendor's library takes.

#include <initializer_list>
#include <vector>

#include "composed/call.h"
#include "infini/ops/value.h"
#include "primitives/activation.h"

namespace infini::ops::composed {

// Whether the library can address these; a kernel declines the others before it does anything.
bool AreAddressable(std::initializer_list<const Tensor*> tensors);

// Another shape for a contiguous tensor.
Tensor Reshaped(const Tensor& tensor, const Tensor::Shape& shape);
inline Tensor Flat(const Tensor& tensor) { return Reshaped(tensor, {tensor.numel()}); }

bool CanConvert(DataType from, DataType to);

// `out = input`, broadcast and converted. `out` may be exactly `input`.
void Assign(Call& call, const Tensor& input, const Tensor& out);

// Contiguous and in `dtype`: the tensor itself, or a copy.
Tensor Dense(Call& call, const Tensor& tensor, DataType dtype);
inline Tensor Dense(Call& call, const Tensor& tensor) {
  return Dense(call, tensor, tensor.dtype());
}

// These three wait for the stream.
Tensor Constant(Call& call, const Scalar& value, DataType dtype, const Tensor::Shape& shape);
Tensor Uploaded(Call& call, const void* contiguous, const Tensor::Shape& shape, DataType dtype);
std::vector<char> Downloaded(Call& call, const Tensor& tensor);

// fp32 `input * factor`, contiguous.
Tensor Scaled(Call& call, const Tensor& input, double factor);

// `out = activation(g) * u`, computed in fp32, for one of `vendor::kActivations`.
void ApplyGate(Call& call, const Gate& gate, const Tensor& g, const Tensor& u, const Tensor& out);

}  // namespace infini::ops::composed
