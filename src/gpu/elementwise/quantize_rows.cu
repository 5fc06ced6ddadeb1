// Quantizes rows of any layout, an element at a time. `blockDim.x` threads own the values that
// share a dynamic scale, and read them twice; a block has `blockDim.y` such segments.

#include "primitives/elementwise/quantize_rows.h"

#include <algorithm>

#include "gpu/base/row_grid.cuh"
#include "gpu/elementwise/activation.cuh"
#include "gpu/elementwise/quantize.cuh"

namespace infini::ops::gpu {
namespace {

using Op = QuantizeRows;

template <typename T>
struct Problem {
  const T *input, *up;
  std::uint8_t* out;
  float* scales;
  std::int64_t input_stride, out_stride;
  std::int64_t width, segment_width, segments;
  Divisor segments_per_row;
  StridedSpace<4> rows;
  Quantizer quantizer;
  bool is_gated;
  Gate gate;
};

template <typename T>
__global__ void __launch_bounds__(kMaxBlockThreads)
    QuantizeElementsKernel(const Problem<T> problem) {
  AllowNextKernel();
  WaitForPreviousKernel();
  const Quantizer& quantizer = problem.quantizer;
  for (std::int64_t first = std::int64_t{blockIdx.x} * blockDim.y; first < problem.segments;
       first += std::int64_t{gridDim.x} * blockDim.y) {
    std::int64_t row = first + threadIdx.y;
    const bool exists = row < problem.segments;
    const std::int64_t place = problem.segments_per_row.Split(row);
    const std::int64_t begin = place * problem.segment_width;
    const std::int64_t end = exists ? min(begin + problem.segment_width, problem.width) : 0;
    const Offsets<4> offsets = problem.rows[row];
    const auto value_at = [&](std::int64_t column) {
      const std::int64_t offset = offsets[Op::kInput] + column * problem.input_stride;
      const float x = ToFloat(problem.input[offset]);
      if (!problem.is_gated) return x;
      return ToFloat(FromFloat<T>(ApplyGate<T>(problem.gate, x, ToFloat(problem.up[offset]))));
    };

    float* const address = problem.scales + offsets[Op::kScales] + place * quantizer.scale_stride;
    float scale = 1;
    if (quantizer.is_dynamic) {
      float amax = 0;
#pragma unroll 1
      for (std::int64_t i = begin + threadIdx.x; i < end; i += blockDim.x) {
        amax = MaxWithFinite(amax, value_at(i));
      }
      scale = quantizer.ScaleFor(LargestInRow(amax), quantizer.LoadBound());
      if (exists && threadIdx.x == 0) *address = scale;
      __syncthreads();  // Before the next segment's reduction.
    } else if (exists) {
      scale = *address;
    }
    const float inverse = 1 / scale;
#pragma unroll 1
    for (std::int64_t i = begin + threadIdx.x; i < end; i += blockDim.x) {
      const float x = value_at(i) * inverse;
      problem.out[offsets[Op::kOut] + i * problem.out_stride] =
          quantizer.is_int8 ? QuantizedByte<true>(x) : QuantizedByte<false>(x);
    }
  }
}

bool QuantizeElements(const Context& context, const Op::Args& args) {
  constexpr int kElementsPerThread = 4;
  const Quantizer& quantizer = args.quantization.quantizer;
  const StridedSpace<4> rows = args.Rows();
  const std::int64_t width = Dim(args.out, -1);
  const std::int64_t segment_width = args.quantization.NeedsWholeRow()
                                         ? width
                                         : std::min<std::int64_t>(width, Quantizer::kGroupSize);
  const std::int64_t segments_per_row = CeilDiv(width, segment_width);
  const std::int64_t segments = rows.count * segments_per_row;
  const dim3 block =
      BlockForRows(context, segments, ThreadsToHold(segment_width, kElementsPerThread));
  DispatchFloat(args.input.dtype(), [&](auto zero) {
    using T = decltype(zero);
    const Problem<T> problem{DataAs<T>(args.input),
                             DataAs<T>(args.up),
                             DataAs<std::uint8_t>(args.out),
                             DataAs<float>(args.quantization.scales),
                             args.input.stride(-1),
                             args.out.stride(-1),
                             width,
                             segment_width,
                             segments,
                             Divisor(segments_per_row),
                             rows,
                             quantizer,
                             args.gate != nullptr,
                             args.gate != nullptr ? *args.gate : Gate{}};
    Launch(context, QuantizeElementsKernel<T>,
           {GridFor(CeilDiv<std::int64_t>(segments, block.y)), block}, problem);
  });
  return true;
}

INFINI_OPS_GPU_KERNEL(QuantizeRows, QuantizeElements, Level::kPortable,
                      Features(kFloats, kGatedQuantization), /*priority=*/1);

}  // namespace
}  // namespace infini::ops::gpu
