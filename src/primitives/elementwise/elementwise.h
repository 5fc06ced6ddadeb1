#pragma once

// The primitives behind every element-wise operator. Inputs broadcast to the shape of `out`, which
// may be exactly one of them.

#include <cstdint>
#include <string_view>

#include "core/check.h"
#include "core/data_types.h"
#include "core/strided.h"
#include "infini/ops/value.h"
#include "primitives/activation.h"

namespace infini::ops {

// `out = function(input, other)`, all in one dtype.
struct MapElements {
  static constexpr std::string_view kName = "map_elements";

  // Each is also a feature, as are the activations.
  enum class Function {
    kAdd,       // `input + alpha * other`
    kMul,       // `input * other`
    kActivate,  // `gate.activation` of `input` alone
    kGate,      // `gate`, where `input` is `g` and `other` is `u`
  };

  struct Args {
    Function function;
    const Tensor& input;
    const Tensor& other;
    const Tensor& out;
    Scalar alpha = Scalar::Int(1);  // Integral for integers.
    Gate gate = {};
  };

  static Args Activated(Activation activation, const Tensor& input, const Tensor& out) {
    Args args{Function::kActivate, input, input, out};
    args.gate.activation = activation;
    return args;
  }

  // `g` and `u` are tensors of their own here, so `gate.is_interleaved` plays no part.
  static Args Gated(const Gate& gate, const Tensor& g, const Tensor& u, const Tensor& out) {
    Args args{Function::kGate, g, u, out};
    args.gate = gate;
    return args;
  }
};

inline Features FeaturesOf(const MapElements::Args& args) {
  using Function = MapElements::Function;
  return Features(args.out.dtype(), args.function)
      .AddIf(args.function == Function::kActivate || args.function == Function::kGate,
             args.gate.activation);
}

inline constexpr Features kAddAndMul(MapElements::Function::kAdd, MapElements::Function::kMul);

// The `g` or the `u` of rows that hold both, as `gate` lays them out.
Tensor GateValues(const Gate& gate, const Tensor& rows);
Tensor UpValues(const Gate& gate, const Tensor& rows);

// `out = input`, between any two dtypes. Within one, the bits are kept.
struct ConvertElements {
  static constexpr std::string_view kName = "convert_elements";

  struct Args {
    const Tensor& input;
    const Tensor& out;
  };
};

inline Features FeaturesOf(const ConvertElements::Args& args) {
  return Features(args.input.dtype(), args.out.dtype());
}

struct FillElements {
  static constexpr std::string_view kName = "fill_elements";

  struct Args {
    Scalar value;
    const Tensor& out;
  };
};

inline Features FeaturesOf(const FillElements::Args& args) { return Features(args.out.dtype()); }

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
  if (bytes == 8) return body(std::uint64_t{});
  Fail(Error::Kind::kUnsupported, "there is no implementation for elements of ", bytes, " bytes");
}

}  // namespace infini::ops
