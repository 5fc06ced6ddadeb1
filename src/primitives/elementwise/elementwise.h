#pragma once

// The primitives behind every element-wise operator. Inputs broadcast to the shape of `out`, which
// may be exactly one of them.

#include <cstdint>
#include <string_view>

#include "core/data_types.h"
#include "core/strided.h"
#include "infini/ops/value.h"

namespace infini::ops {

// `out = function(input, other)`, all in one dtype. A function of one value ignores `other`.
struct MapElements {
  static constexpr std::string_view kName = "map_elements";

  // All take the four float dtypes, but for `kSiluAndMul`, which lacks fp64. `kAdd` and `kMul` also
  // take every integer, and `kRelu` the signed ones.
  enum class Function { kAdd, kMul, kSiluAndMul, kRelu, kSilu, kSigmoid, kGelu, kGeluTanh };

  struct Args {
    Function function;
    const Tensor& input;
    const Tensor& other;
    const Tensor& out;
    Scalar alpha = Scalar::Int(1);  // Of `kAdd`; integral for integers.
  };
};

// `out = input`, between any two dtypes. Within one, the bits are kept.
struct ConvertElements {
  static constexpr std::string_view kName = "convert_elements";

  struct Args {
    const Tensor& input;
    const Tensor& out;
  };
};

struct FillElements {
  static constexpr std::string_view kName = "fill_elements";

  struct Args {
    Scalar value;
    const Tensor& out;
  };
};

// The tensors of `ElementSpace`.
enum ElementOperand { kOutElement, kInputElement, kOtherElement };

// Every element of `out` in the order of its memory, and the inputs' elements that belong to it.
StridedSpace<3> ElementSpace(const Tensor& out, const Tensor& input, const Tensor& other);

// fp16, bf16, fp32, fp64 or an integer.
void RequireRealNumbers(std::string_view name, const Tensor& tensor);

// Calls `body` with a zero of the unsigned type of 1, 2, 4 or 8 bytes. Wrapping arithmetic and
// copies need no more than that of a dtype.
template <typename Body>
void DispatchSize(std::size_t bytes, Body&& body) {
  if (bytes == 1) return body(std::uint8_t{});
  if (bytes == 2) return body(std::uint16_t{});
  if (bytes == 4) return body(std::uint32_t{});
  return body(std::uint64_t{});
}

}  // namespace infini::ops
