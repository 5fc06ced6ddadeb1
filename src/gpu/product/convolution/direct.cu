// Convolutions with so few filters in a group, as depthwise ones have, that a product would leave
// its tiles nearly empty. A thread sums `kHeld` outputs of one row and one filter, which share each
// weight that it loads. Its neighbours have the outputs that are next in memory.

#include <cstdint>
#include <cstdlib>

#include "gpu/base/items.cuh"
#include "primitives/product/convolution/phase.h"

namespace infini::ops::gpu {
namespace {

constexpr int kHeld = 4;
constexpr int64_t kMaxFilters = 4;
constexpr int64_t kMaxDepth = 2048;  // One thread adds up all of it.

// An item is taken apart by these, from the first to the last. Of the two that count output
// channels, one is 1.
struct ItemCounts {
  Divisor inner_channels, runs, y, z, outer_channels;
  Divisor filters;  // Takes an output channel apart.
};

template <typename T>
__global__ void __launch_bounds__(kItemThreads)
    DirectConvolutionKernel(const Phase phase, const ItemCounts counts, const int64_t items) {
  const Windows &input = phase.input, &weight = phase.weight, &out = phase.out;
  ForEachItem(items, [&](int64_t item) {
    int64_t image = item;
    int64_t group = counts.inner_channels.Split(image);
    const int64_t x = counts.runs.Split(image);
    const int64_t y = counts.y.Split(image), z = counts.z.Split(image);
    group += counts.outer_channels.Split(image);
    const int64_t filter = counts.filters.Split(group);
    const int64_t apart = counts.runs.value();  // The thread has outputs `x + i * apart`.

    const T* const inputs = static_cast<const T*>(input.data) + group * input.group_stride;
    const T* const weights = static_cast<const T*>(weight.data) + group * weight.group_stride +
                             weight.Corner(filter, 0, 0, 0).offset;
    const WindowPoint corner = input.Corner(image, z, y, x);
    const int64_t window_step = apart * input.x.step;
    float sums[kHeld] = {};
    // Unrolled, these short loops would take up to 216 registers on an H100.
    const auto add_row_of_taps = [&](WindowPoint at, int64_t weight_offset) {
#pragma unroll 1
      for (int tap = 0; tap < static_cast<int>(input.x.taps); ++tap) {
        const float factor = ToFloat(weights[weight_offset]);
#pragma unroll
        for (int i = 0; i < kHeld; ++i) {
          const bool is_inside = input.x.Contains(at.x + i * window_step);
          const T value = is_inside ? inputs[at.offset + i * window_step * input.x.stride] : T{};
          sums[i] = fmaf(ToFloat(value), factor, sums[i]);
        }
        at = at + input.Tap(0, 0, 0, 1);
        weight_offset += weight.Tap(0, 0, 0, 1).offset;
      }
    };
#pragma unroll 1
    for (int channel = 0; channel < static_cast<int>(input.channels); ++channel) {
#pragma unroll 1
      for (int tap_z = 0; tap_z < static_cast<int>(input.z.taps); ++tap_z) {
        WindowPoint at = corner + input.Tap(channel, tap_z, 0, 0);
        int64_t weight_offset = weight.Tap(channel, tap_z, 0, 0).offset;
#pragma unroll 1
        for (int tap_y = 0; tap_y < static_cast<int>(input.y.taps); ++tap_y) {
          if (input.z.Contains(at.z) && input.y.Contains(at.y)) add_row_of_taps(at, weight_offset);
          at = at + input.Tap(0, 0, 1, 0);
          weight_offset += weight.Tap(0, 0, 1, 0).offset;
        }
      }
    }

    const float bias =
        phase.bias.data == nullptr ? 0 : ToFloat(*phase.bias.At<const T>(group, 0, filter));
    T* const results = static_cast<T*>(out.data) + group * out.group_stride +
                       filter * out.channel_stride + out.Corner(image, z, y, x).offset;
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (x + i * apart >= out.x.count) break;
      results[i * apart * out.x.step * out.x.stride] = FromFloat<T>(sums[i] + bias);
    }
  });
}

bool DirectConvolution(const Context& context, const Convolve::Args& args) {
  const int64_t channels = Dim(args.out, 1);
  const int64_t depth = static_cast<int64_t>(args.weight.numel()) / channels;
  if (args.Filters() > kMaxFilters || depth > kMaxDepth) return false;
  const bool is_channels_last = args.groups > 1 && std::abs(args.input.stride(1)) == 1;
  ForEachPhase(args, [&](const Phase& phase) {
    const Windows& out = phase.out;
    const auto runs = CeilDiv<int64_t>(out.x.count, kHeld);
    const ItemCounts counts{Divisor(is_channels_last ? channels : 1),
                            Divisor(runs),
                            Divisor(out.y.count),
                            Divisor(out.z.count),
                            Divisor(is_channels_last ? 1 : channels),
                            Divisor(phase.Filters())};
    const int64_t items = out.images * channels * out.z.count * out.y.count * runs;
    DispatchFloat(phase.dtype, [&](auto zero) {
      Launch(context, DirectConvolutionKernel<decltype(zero)>, ShapeForItems(items), phase, counts,
             items);
    });
  });
  return true;
}

INFINI_OPS_GPU_KERNEL(Convolve, DirectConvolution, Level::kPortable, kFloats, /*priority=*/1);

}  // namespace
}  // namespace infini::ops::gpu
