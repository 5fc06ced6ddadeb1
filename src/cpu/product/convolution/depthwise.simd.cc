// Depthwise convolutions, whose products would have one column each. A lane is a channel, whatever
// the layout. A task widens the inputs of one tile of outputs to fp32, with their padding, and then
// sums without a test or a conversion.

#include <algorithm>
#include <cstdint>

#include "cpu/base/kernel.h"
#include "cpu/base/parallel.h"
#include "cpu/base/simd/transpose.h"
#include "primitives/product/convolution/phase.h"

namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL {
namespace {

constexpr int kHeld = 8;  // Neighbouring outputs whose sums are in registers.
constexpr int64_t kTileOutputs = 1024, kMaxTileHeight = 32;

// Beyond these, products are the better way.
constexpr int64_t kMinGroups = 4, kMaxFilters = 4;
constexpr double kMaxTileInputs = 1 << 16;

// Some outputs of one plane, and the box of inputs under them: a plane for each tap along `z`.
struct TileShape {
  explicit TileShape(const Windows& input)
      : height(std::min(input.y.count, kMaxTileHeight)),
        width(RoundUp<int64_t>(std::min(input.x.count, kTileOutputs / height), kHeld)),
        box_height(input.y.Extent(height)),
        box_width(input.x.Extent(width)) {}

  int64_t height, width;
  int64_t box_height, box_width;
};

// Up to `kLanes` channels, at evenly spaced positions in a tensor.
template <typename T>
struct Strip {
  T* data;
  int64_t lane_stride;
  int lanes;
  int64_t stride;
  int64_t count;

  void Read(Vector* vectors) const {
    if (stride != 1) {
      for (int64_t i = 0; i < count; ++i) {
        vectors[i] = LoadStrided(data + i * stride, lane_stride, lanes);
      }
      return;
    }
    ForEachVector(count, [&](int64_t first, int taken) {
      Vector square[kLanes] = {};
      for (int lane = 0; lane < lanes; ++lane) {
        square[lane] = LoadPartial(data + lane * lane_stride + first, taken);
      }
      Transpose(square);
      for (int i = 0; i < taken; ++i) vectors[first + i] = square[i];
    });
  }

  void Write(const Vector* vectors) const {
    if (stride != 1) {
      for (int64_t i = 0; i < count; ++i) {
        StoreStrided(data + i * stride, lane_stride, vectors[i], lanes);
      }
      return;
    }
    ForEachVector(count, [&](int64_t first, int taken) {
      Vector square[kLanes] = {};
      for (int i = 0; i < taken; ++i) square[i] = vectors[first + i];
      Transpose(square);
      for (int lane = 0; lane < lanes; ++lane) {
        StorePartial(data + lane * lane_stride + first, square[lane], taken);
      }
    });
  }
};

// Up to `kLanes` groups of a tile, from its first output on.
struct Task {
  int64_t group, image, z, y, x;
  int lanes;
};

template <typename T>
class TileRunner {
 public:
  TileRunner(const Phase& phase, const TileShape& tile)
      : phase_(phase),
        tile_(tile),
        taps_(phase.Depth()),
        places_(taps_),
        weights_(taps_),
        box_(phase.input.z.taps * tile.box_height * tile.box_width),
        sums_(tile.width) {
    const Windows& input = phase.input;
    for (int64_t tap = 0; tap < taps_; ++tap) {
      const WindowPoint way = input.TapOfColumn(tap);
      const int64_t plane = way.z / input.z.dilation;
      places_[tap] = {(plane * tile.box_height + way.y) * tile.box_width + way.x,
                      phase.weight.CornerOfRow(0).offset + phase.weight.TapOfColumn(tap).offset};
    }
  }

  void Run(const Task& task) const {
    const Windows& out = phase_.out;
    const int64_t height = std::min(tile_.height, out.y.count - task.y);
    const int64_t width = std::min(tile_.width, out.x.count - task.x);
    FillBox(task, phase_.input.y.Extent(height));
    for (int64_t filter = 0; filter < phase_.Filters(); ++filter) {
      const Vector bias = LoadFilter(task, filter);
      for (int64_t y = 0; y < height; ++y) {
        SumRow(y, width, bias);
        const int64_t offset = out.Corner(task.image, task.z, task.y + y, task.x).offset;
        StripOf(out, task, offset + filter * out.channel_stride, out.x.step, width)
            .Write(sums_.data());
      }
    }
  }

 private:
  // Where a tap is, from the first of a window in the box and of a filter in the weight.
  struct TapPlace {
    int64_t in_box, in_weight;
  };

  static Strip<T> StripOf(const Windows& windows, const Task& task, int64_t offset, int64_t step,
                          int64_t count) {
    return {static_cast<T*>(windows.data) + task.group * windows.group_stride + offset,
            windows.group_stride, task.lanes, step * windows.x.stride, count};
  }

  void FillBox(const Task& task, int64_t rows) const {
    const Windows& input = phase_.input;
    const WindowPoint corner = input.Corner(task.image, task.z, task.y, task.x);
    const int64_t first = std::clamp<int64_t>(-corner.x, 0, tile_.box_width);
    const int64_t end = std::clamp(input.x.size - corner.x, first, tile_.box_width);
    for (int64_t plane = 0; plane < input.z.taps; ++plane) {
      const WindowPoint top = corner + input.Tap(0, plane, 0, 0);
      for (int64_t y = 0; y < rows; ++y) {
        Vector* const row = &box_[(plane * tile_.box_height + y) * tile_.box_width];
        const bool is_inside = input.z.Contains(top.z) && input.y.Contains(top.y + y);
        const int64_t count = is_inside ? end - first : 0;
        for (int64_t x = 0; x < first; ++x) row[x] = Vector{};
        for (int64_t x = first + count; x < tile_.box_width; ++x) row[x] = Vector{};
        if (count == 0) continue;
        const int64_t offset = top.offset + y * input.y.stride + first * input.x.stride;
        StripOf(input, task, offset, 1, count).Read(row + first);
      }
    }
  }

  // Gives the bias.
  Vector LoadFilter(const Task& task, int64_t filter) const {
    const Windows& weight = phase_.weight;
    const T* const taps = static_cast<const T*>(weight.data) + task.group * weight.group_stride +
                          filter * weight.image_stride;
    for (int64_t tap = 0; tap < taps_; ++tap) {
      weights_[tap] = LoadStrided(taps + places_[tap].in_weight, weight.group_stride, task.lanes);
    }
    const MatrixView& bias = phase_.bias;
    if (bias.data == nullptr) return Vector{};
    return LoadStrided(bias.At<const T>(task.group, 0, filter), bias.group_stride, task.lanes);
  }

  void SumRow(int64_t y, int64_t width, Vector bias) const {
    const int64_t step = phase_.input.x.step;
    const Vector* const row = &box_[y * phase_.input.y.step * tile_.box_width];
    for (int64_t x = 0; x < width; x += kHeld) {
      Vector sums[kHeld] = {};
      for (int64_t tap = 0; tap < taps_; ++tap) {
        const Vector* const inputs = row + x * step + places_[tap].in_box;
#pragma GCC unroll 8
        for (int i = 0; i < kHeld; ++i) sums[i] = Fma(inputs[i * step], weights_[tap], sums[i]);
      }
#pragma GCC unroll 8
      for (int i = 0; i < kHeld; ++i) sums_[x + i] = sums[i] + bias;
    }
  }

  const Phase& phase_;
  const TileShape tile_;
  const int64_t taps_;
  const Scratch<TapPlace> places_;
  const Scratch<Vector> weights_, box_, sums_;
};

template <typename T>
void RunPhase(const Phase& phase) {
  const Windows& out = phase.out;
  const TileShape tile(phase.input);
  const int64_t across = CeilDiv(out.x.count, tile.width), down = CeilDiv(out.y.count, tile.height);
  const auto blocks = CeilDiv<int64_t>(out.groups, kLanes);
  const int64_t grain = GrainFor(tile.height * tile.width * (kLanes + phase.Depth()));
  ParallelFor(
      out.images * out.z.count * down * across * blocks, grain, [&](int64_t begin, int64_t end) {
        const TileRunner<T> runner(phase, tile);
        for (int64_t index = begin; index < end; ++index) {
          const int64_t group = index % blocks * kLanes, place = index / blocks;
          const int64_t plane = place / across / down;
          runner.Run({.group = group,
                      .image = plane / out.z.count,
                      .z = plane % out.z.count,
                      .y = place / across % down * tile.height,
                      .x = place % across * tile.width,
                      .lanes = static_cast<int>(std::min<int64_t>(kLanes, out.groups - group))});
        }
      });
}

bool HasSmallBoxes(const Phase& phase) {
  const TileShape tile(phase.input);
  const double inputs = static_cast<double>(phase.input.z.taps) * tile.box_height * tile.box_width;
  return phase.Depth() > 0 && inputs <= kMaxTileInputs;
}

bool ConvolveDepthwise(const Context& /*context*/, const Convolve::Args& args) {
  bool suits = args.groups == Dim(args.input, 1) && args.groups >= kMinGroups &&
               args.Filters() <= kMaxFilters;
  if (suits) ForEachPhase(args, [&](const Phase& phase) { suits = suits && HasSmallBoxes(phase); });
  if (!suits) return false;
  DispatchFloat(args.input.dtype(),
                [&](auto zero) { ForEachPhase(args, RunPhase<decltype(zero)>); });
  return true;
}

INFINI_OPS_CPU_KERNEL(Convolve, ConvolveDepthwise, kFloats, /*priority=*/1);

}  // namespace
}  // namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL
