// Every convolution. The checks take any dtype, since the PyTorch backend may have a kernel for it.

#include "infini/ops/convolution.h"

#include <algorithm>
#include <cstdint>

#include "core/define.h"
#include "infini/ops/conv1d.h"
#include "infini/ops/conv2d.h"
#include "infini/ops/conv3d.h"
#include "infini/ops/conv_infinilm.h"
#include "primitives/product/convolution/convolve.h"

namespace infini::ops {
namespace {

using Args = Convolve::Args;

// With these limits, no coordinate of a window overflows.
constexpr int64_t kMaxOption = INT32_MAX;
constexpr int64_t kMaxSize = int64_t{1} << 60;

std::size_t RequireAxes(const Tensor& weight) {
  Require(weight.ndim() >= 3 && weight.ndim() <= 2 + Convolve::kMaxAxes,
          "weight must have 3, 4 or 5 dimensions, got ", weight.ndim());
  return weight.ndim() - 2;
}

Dimensions<int64_t> PerAxis(const Arguments& arguments, std::string_view name, std::size_t axes,
                            int64_t least) {
  const Span<Scalar> numbers = arguments[name];
  Require(numbers.size() == 1 || numbers.size() == axes, name,
          " must have one number, or one for each of ", axes, " spatial dimensions, got ", numbers);
  Dimensions<int64_t> values;
  for (std::size_t axis = 0; axis < axes; ++axis) {
    values.push_back(numbers[numbers.size() == 1 ? 0 : axis].integer);
    Require(values.back() >= least && values.back() <= kMaxOption, name, " must be in [", least,
            ", 2^31), got ", numbers);
  }
  return values;
}

// The elements from a window's first tap to its last.
int64_t SpanOf(const Args& args, std::size_t axis) {
  const auto taps = static_cast<int64_t>(args.weight.shape()[2 + axis]);
  Require(taps > 0 && taps < kMaxSize / args.dilation[axis], "weight ", args.weight.shape(),
          " with dilation ", args.dilation, " must span from 1 to 2^60 elements in each dimension");
  return (taps - 1) * args.dilation[axis] + 1;
}

void SetPaddingByName(std::string_view name, Args& args) {
  Require(name == "valid" || name == "same", "padding must be 'valid' or 'same', got '", name, "'");
  args.pads_to_same = name == "same";
  for (std::size_t axis = 0; axis < args.stride.size(); ++axis) {
    Require(!args.pads_to_same || args.stride[axis] == 1,
            "stride must be 1 where padding is 'same', got ", args.stride);
    args.padding.push_back(args.pads_to_same ? (SpanOf(args, axis) - 1) / 2 : 0);
  }
}

// All of a call but its transposition.
Args ArgsOf(const Arguments& arguments) {
  Args args{arguments["input"], arguments["weight"], arguments["bias"], arguments["out"]};
  const std::size_t axes = RequireAxes(args.weight);
  args.stride = PerAxis(arguments, "stride", axes, 1);
  args.dilation = PerAxis(arguments, "dilation", axes, 1);
  if (arguments["padding"].value().kind() == Value::Kind::kString) {
    SetPaddingByName(arguments["padding"], args);
  } else {
    args.padding = PerAxis(arguments, "padding", axes, 0);
  }
  args.output_padding.resize(axes);
  args.groups = arguments["groups"];
  return args;
}

int64_t OutputSize(const Args& args, std::size_t axis, int64_t size) {
  const int64_t span = SpanOf(args, axis), stride = args.stride[axis];
  const int64_t padding = 2 * args.padding[axis];
  if (args.pads_to_same) return size;
  if (!args.is_transposed) {
    Require(size + padding >= span, "input ", args.input.shape(), " with padding ", args.padding,
            " must be no smaller than weight ", args.weight.shape(), " with dilation ",
            args.dilation);
    return (size + padding - span) / stride + 1;
  }
  Require(args.output_padding[axis] < std::max(stride, args.dilation[axis]),
          "output_padding must be less than stride ", args.stride, " or dilation ", args.dilation,
          ", got ", args.output_padding);
  Require(size < kMaxSize / stride, "input ", args.input.shape(), " is too large for stride ",
          args.stride);
  const int64_t whole = (size - 1) * stride + span + args.output_padding[axis];
  Require(padding <= whole, "padding ", args.padding, " must not cut more than the ", whole,
          " outputs of a dimension");
  return whole - padding;
}

// Gives the channels of the output.
int64_t RequireChannels(const Args& args, int64_t in_channels) {
  const Tensor& weight = args.weight;
  const int64_t groups = args.groups;
  Require(groups > 0 && Dim(weight, 0) >= groups && Dim(weight, 0) % groups == 0,
          "groups must divide the first dimension of weight ", weight.shape(), ", got ", groups);
  Require(Dim(weight, 1) < kMaxSize / groups, "weight ", weight.shape(), " is too large");
  const int64_t outer = Dim(weight, 0), inner = Dim(weight, 1) * groups;
  const int64_t expected = args.is_transposed ? outer : inner;
  Require(in_channels == expected, "input must have ", expected, " channels to match weight ",
          weight.shape(), " in ", groups, " groups, got ", args.input.shape());
  const int64_t out_channels = args.is_transposed ? inner : outer;
  if (args.bias) RequireShape("bias", *args.bias, {out_channels}, "weight", weight);
  return in_channels == 0 ? 0 : out_channels;  // As in PyTorch.
}

// `input` and `out` may lack the batch dimension.
void CheckAndRun(const Context& context, Args args) {
  const Tensor& input = args.input;
  if (context.slot == kNativeSlot) RequireFloat("input", input);
  RequireSameDataType("weight", args.weight, "input", input);
  if (args.bias) RequireSameDataType("bias", *args.bias, "input", input);
  RequireSameDataType("out", args.out, "input", input);

  const std::size_t axes = args.stride.size();
  Require(input.ndim() == axes + 1 || input.ndim() == axes + 2, "input must have ", axes + 1,
          " or ", axes + 2, " dimensions to match weight ", args.weight.shape(), ", got ",
          input.shape());
  const std::size_t channel_dim = input.ndim() - axes - 1;
  Tensor::Shape shape = input.shape();
  for (const Tensor::Size size : shape) {
    Require(size < kMaxSize, "input ", input.shape(), " is too large");
  }
  shape[channel_dim] = RequireChannels(args, static_cast<int64_t>(shape[channel_dim]));
  for (std::size_t axis = 0; axis < axes; ++axis) {
    Tensor::Size& size = shape[channel_dim + 1 + axis];
    size = OutputSize(args, axis, static_cast<int64_t>(size));
  }
  RequireShape("out", args.out, shape, "input", input);
  Require(input.numel() > 0 || args.out.numel() == 0,
          "input must have no empty spatial dimension, got ", input.shape());

  if (channel_dim == 0) {
    args.input = Unsqueeze(args.input, 0);
    args.out = Unsqueeze(args.out, 0);
  }
  Run<Convolve>(context, args);
}

void ConvolveAlong(std::size_t axes, const Context& context, const Arguments& arguments) {
  RequireRank("weight", arguments["weight"], 2 + axes);
  CheckAndRun(context, ArgsOf(arguments));
}

}  // namespace

void Convolution::Forward(const Context& context, const Arguments& arguments) {
  Args args = ArgsOf(arguments);
  RequireRank("input", args.input, args.weight.ndim());
  args.is_transposed = arguments["transposed"];
  if (args.is_transposed) {
    args.output_padding = PerAxis(arguments, "output_padding", args.stride.size(), 0);
  }
  CheckAndRun(context, args);
}

void Conv1d::Forward(const Context& context, const Arguments& arguments) {
  ConvolveAlong(1, context, arguments);
}

void Conv2d::Forward(const Context& context, const Arguments& arguments) {
  ConvolveAlong(2, context, arguments);
}

void Conv3d::Forward(const Context& context, const Arguments& arguments) {
  ConvolveAlong(3, context, arguments);
}

void ConvInfinilm::Forward(const Context& context, const Arguments& arguments) {
  CheckAndRun(context, ArgsOf(arguments));
}

INFINI_OPS_DEFINE(Convolution, Convolve);
INFINI_OPS_DEFINE(Conv1d, Convolve);
INFINI_OPS_DEFINE(Conv2d, Convolve);
INFINI_OPS_DEFINE(Conv3d, Convolve);
INFINI_OPS_DEFINE(ConvInfinilm, Convolve);

}  // namespace infini::ops
