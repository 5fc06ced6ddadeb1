#include "primitives/product/convolution/phase.h"

#include <cstdlib>
#include <numeric>

#include "primitives/product/orientation.h"

namespace infini::ops {
namespace {

constexpr int kFirstAxis = 2;  // After the batch and the channels.

// That of a dimension of size 1 may be anything, and could overflow an offset.
int64_t StrideOf(const Tensor& tensor, Tensor::Index dim) {
  return tensor.size(dim) == 1 ? 0 : tensor.stride(dim);
}

// Of `[images, groups * channels, ...]`, before its axes are set.
Windows ImagesOf(const Tensor& tensor, int64_t groups) {
  Windows windows;
  windows.data = tensor.data();
  windows.groups = groups;
  windows.images = Dim(tensor, 0);
  windows.channels = Dim(tensor, 1) / groups;
  windows.image_stride = StrideOf(tensor, 0);
  windows.channel_stride = StrideOf(tensor, 1);
  windows.group_stride = groups == 1 ? 0 : windows.channels * windows.channel_stride;
  windows.is_channels_last = windows.channels > 1 && std::abs(windows.channel_stride) == 1;
  return windows;
}

// The same for the weight, whose columns must be in the order of the input's.
Windows FiltersOf(const Convolve::Args& args, const Windows& input) {
  Windows windows = input;
  windows.data = args.weight.data();
  windows.images = args.Filters();
  windows.image_stride = StrideOf(args.weight, args.is_transposed ? 1 : 0);
  windows.channel_stride = StrideOf(args.weight, args.is_transposed ? 0 : 1);
  windows.group_stride =
      args.groups == 1 ? 0 : Dim(args.weight, 0) / args.groups * StrideOf(args.weight, 0);
  return windows;
}

// How the three tensors of a phase run along one spatial dimension.
struct PhaseAxis {
  WindowAxis input, weight, out;
};

PhaseAxis OrdinaryAxis(const Convolve::Args& args, int axis) {
  const int dim = kFirstAxis + axis;
  const int64_t count = Dim(args.out, dim), taps = Dim(args.weight, dim);
  return {.input = {.size = Dim(args.input, dim),
                    .stride = StrideOf(args.input, dim),
                    .count = count,
                    .origin = -args.padding[axis],
                    .step = args.stride[axis],
                    .taps = taps,
                    .dilation = args.dilation[axis]},
          .weight = {.size = taps, .stride = StrideOf(args.weight, dim), .taps = taps},
          .out = {.size = count, .stride = StrideOf(args.out, dim), .count = count}};
}

// For the outputs `first + i * stride`. Output `o` takes input `(o + padding - t * dilation) /
// stride` through tap `t`, wherever that is a whole number. So it meets every `period`-th tap, and
// as the inputs rise these fall.
PhaseAxis TransposedAxis(const Convolve::Args& args, int axis, int64_t first) {
  const int64_t stride = args.stride[axis], dilation = args.dilation[axis];
  const int64_t common = std::gcd(stride, dilation), period = stride / common;
  const int64_t padded = first + args.padding[axis];
  PhaseAxis along = OrdinaryAxis(args, axis);
  auto& [input, weight, out] = along;
  int64_t last_tap = weight.size - 1;
  while (last_tap >= 0 && (padded - last_tap * dilation) % stride != 0) --last_tap;

  out.origin = first;
  out.step = stride;
  input.count = out.count = CeilDiv(out.size - first, stride);
  input.taps = weight.taps = last_tap < 0 ? 0 : last_tap / period + 1;
  input.origin = (padded - last_tap * dilation) / stride;
  input.step = 1;
  input.dilation = dilation / common;
  weight.origin = last_tap;
  weight.dilation = -period;
  return along;
}

int64_t PhasesAlong(const Convolve::Args& args, int axis) {
  return args.is_transposed ? std::min(args.stride[axis], Dim(args.out, kFirstAxis + axis)) : 1;
}

// Whether the axis only ever pairs one input with one tap.
bool IsTrivial(const PhaseAxis& along) {
  return along.out.size == 1 && along.weight.size == 1 && along.input.taps == 1 &&
         along.input.origin == 0;
}

}  // namespace

int64_t CountPhases(const Convolve::Args& args) {
  int64_t count = 1;
  for (int axis = 0; axis < static_cast<int>(args.stride.size()); ++axis) {
    count *= PhasesAlong(args, axis);
  }
  return count;
}

Phase PhaseOf(const Convolve::Args& args, int64_t index) {
  const Windows input = ImagesOf(args.input, args.groups);
  Phase phase{args.input.dtype(), input, FiltersOf(args, input), ImagesOf(args.out, args.groups),
              MatrixView()};
  if (args.bias) {
    const int64_t stride = StrideOf(*args.bias, 0);
    phase.bias = {args.bias->data(), args.groups == 1 ? 0 : args.Filters() * stride, 0, stride};
  }
  // Kernels work along `x`, so that is the last axis which is not trivial.
  constexpr WindowAxis Windows::*kInnermostFirst[] = {&Windows::x, &Windows::y, &Windows::z};
  int placed = 0;
  for (int axis = static_cast<int>(args.stride.size()) - 1; axis >= 0; --axis) {
    const int64_t phases = PhasesAlong(args, axis);
    const PhaseAxis along =
        args.is_transposed ? TransposedAxis(args, axis, index % phases) : OrdinaryAxis(args, axis);
    index /= phases;
    if (IsTrivial(along)) continue;
    const auto member = kInnermostFirst[placed++];
    phase.input.*member = along.input;
    phase.weight.*member = along.weight;
    phase.out.*member = along.out;
  }
  return phase;
}

Product::Args Phase::ProductOf(const MatrixView& windows, const MatrixView& filters,
                               const MatrixView& results, int64_t rows, int64_t depth) const {
  Product::Args product;
  product.m = rows;
  product.n = Filters();
  product.k = depth;
  product.dtype = product.a.dtype = product.b.dtype = dtype;
  product.groups.count = Groups();
  product.epilogue.addend = bias;
  product.epilogue.beta = bias.data == nullptr ? 0 : 1;
  static_cast<MatrixView&>(product.a) = windows;
  static_cast<MatrixView&>(product.b) = {filters.data, filters.group_stride, filters.column_stride,
                                         filters.row_stride};
  product.out = results;
  if (Groups() == 1) product.a.group_stride = product.b.group_stride = product.out.group_stride = 0;
  NormalizeStrides(product);
  return Oriented(product);
}

int64_t Phase::RowsPerChunk(int64_t most) const {
  constexpr int64_t kAlignment = 8;  // Chunks of a column-major matrix then stay aligned.
  // Each chunk reads all filters, so it should not have far fewer rows than they do.
  const int64_t least = std::clamp<int64_t>(Filters(), 2 * kAlignment, 256);
  const int64_t chunks = CeilDiv(Rows(), std::max(most, least) / kAlignment * kAlignment);
  return std::min(Rows(), RoundUp(CeilDiv(Rows(), chunks), kAlignment));
}

}  // namespace infini::ops
