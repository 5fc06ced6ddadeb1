// Slot 8 of the convolutions, which also takes the dtypes that no native kernel does.

#include "primitives/product/convolution/convolve.h"

#include <ATen/ops/conv1d.h>
#include <ATen/ops/conv2d.h>
#include <ATen/ops/conv3d.h>
#include <ATen/ops/convolution.h>

#include <string_view>

#include "primitives/elementwise/any_element.h"
#include "torch/slots.h"
#include "torch/tensors.h"

namespace infini::ops::torch_backend {
namespace {

c10::IntArrayRef ListOf(const Dimensions<int64_t>& values) {
  return {values.data(), values.size()};
}

at::Tensor ResultOf(const Convolve::Args& args) {
  const at::Tensor input = Borrow(args.input), weight = Borrow(args.weight);
  const std::optional<at::Tensor> bias = Borrow(args.bias);
  const c10::IntArrayRef stride = ListOf(args.stride), dilation = ListOf(args.dilation);
  const int64_t groups = args.groups;
  if (args.is_transposed) {
    return at::convolution(input, weight, bias, stride, ListOf(args.padding), dilation, true,
                           ListOf(args.output_padding), groups);
  }
  // Unlike `at::convolution`, these take complex numbers and uneven padding.
  const auto with = [&](auto padding) {
    const std::size_t axes = stride.size();
    if (axes == 1) return at::conv1d(input, weight, bias, stride, padding, dilation, groups);
    if (axes == 2) return at::conv2d(input, weight, bias, stride, padding, dilation, groups);
    return at::conv3d(input, weight, bias, stride, padding, dilation, groups);
  };
  return args.pads_to_same ? with(std::string_view("same")) : with(ListOf(args.padding));
}

bool AtenConvolution(const Context& /*context*/, const Convolve::Args& args) {
  const at::Tensor result = ResultOf(args);
  RequireFits("out", args.out, result);
  Store(result, args.out);
  return true;
}

[[maybe_unused]] const bool kConvolveAdded =
    AddKernel<Convolve, AtenConvolution>(kAtenSlot, "AtenConvolution", kElementTypes);

}  // namespace
}  // namespace infini::ops::torch_backend
