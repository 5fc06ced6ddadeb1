#pragma once

// Quantizes rows that are in registers, for every kernel with a quantized output.

#include <cstdint>
#include <type_traits>

#include "gpu/base/launch.h"
#include "gpu/base/reduce.cuh"
#include "gpu/base/vector.cuh"
#include "primitives/quantization.h"

namespace infini::ops::gpu {

// Of a 16-bit float: a load of 16 bytes, and a store of 8.
inline constexpr int kQuantizedVectorSize = 8;
inline constexpr int kVectorsPerScaleGroup = Quantizer::kGroupSize / kQuantizedVectorSize;

// `x * 0 + x` turns an infinity into NaN, which loses to any number in a maximum.
__device__ __forceinline__ float MaxWithFinite(float largest, float x) {
  return fmaxf(largest, fabsf(fmaf(x, 0, x)));
}

template <typename T, int kSize>
__device__ __forceinline__ float LargestFinite(const Vector<T, kSize>* vectors, int count) {
#ifdef INFINI_OPS_PTX
  if constexpr (sizeof(T) == 2 && kSize == 8) {
    unsigned largest = 0;
    const auto take = [&](unsigned pair) {
      if constexpr (std::is_same_v<T, Half>) {
        asm("abs.f16x2 %1, %1; fma.rn.f16x2 %1, %1, %2, %1; max.f16x2 %0, %0, %1;"
            : "+r"(largest), "+r"(pair)
            : "r"(0));
      } else {
        asm("abs.bf16x2 %1, %1; fma.rn.bf16x2 %1, %1, %2, %1; max.bf16x2 %0, %0, %1;"
            : "+r"(largest), "+r"(pair)
            : "r"(0));
      }
    };
#pragma unroll
    for (int v = 0; v < count; ++v) {
      take(vectors[v].word.x);
      take(vectors[v].word.y);
      take(vectors[v].word.z);
      take(vectors[v].word.w);
    }
    return ToFloat(T{static_cast<std::uint16_t>(max(largest >> 16, largest & 0xffff))});
  }
#endif
  float largest = 0;
#pragma unroll
  for (int v = 0; v < count; ++v) {
    float values[kSize];
    vectors[v].ToFloats(values);
#pragma unroll
    for (const float x : values) largest = MaxWithFinite(largest, x);
  }
  return largest;
}

// `WarpReduce` of numbers that are not negative, whose bits order as they do.
__device__ __forceinline__ float LargestInWarp(float magnitude) {
#ifdef INFINI_OPS_PTX
  return BitCast<float>(__reduce_max_sync(kAllLanes, BitCast<unsigned>(magnitude)));
#else
  return WarpReduce(magnitude, Max{});
#endif
}

// Over the threads of each row of a `BlockForRows`. Using it again takes a barrier in between.
__device__ __forceinline__ float LargestInRow(float magnitude) {
  __shared__ BlockReduceStorage<float> storage;
  if (blockDim.x < kWarpSize) return GroupReduce(magnitude, static_cast<int>(blockDim.x), Max{});
  magnitude = LargestInWarp(magnitude);
  if (blockDim.x == kWarpSize) return magnitude;
  const unsigned warps = blockDim.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  float* const of_warp = storage.of_warp + threadIdx.y * warps;
  if (lane == 0) of_warp[threadIdx.x / kWarpSize] = magnitude;
  __syncthreads();
  return LargestInWarp(lane < warps ? of_warp[lane] : 0);
}

// The `QuantizedByte` of four values, `a` in the lowest.
template <bool kIsInt8>
__device__ __forceinline__ std::uint32_t QuantizedWord(float a, float b, float c, float d) {
#ifdef INFINI_OPS_PTX
  std::uint32_t word;
  if constexpr (kIsInt8) {
    // NaN converts to 0.
    asm("cvt.pack.sat.s8.s32.b32 %0, %4, %3, 0; cvt.pack.sat.s8.s32.b32 %0, %2, %1, %0;"
        : "=&r"(word)
        : "r"(__float2int_rn(a)), "r"(__float2int_rn(b)), "r"(__float2int_rn(c)),
          "r"(__float2int_rn(d)));
    return word;
  }
#if __CUDA_ARCH__ >= 890
  if constexpr (!kIsInt8) {
    asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;"
        " cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }"
        : "=r"(word)
        : "f"(a), "f"(b), "f"(c), "f"(d));
    return word;
  }
#endif
#endif
  const auto byte = [](float x) { return std::uint32_t{QuantizedByte<kIsInt8>(x)}; };
  return byte(a) | byte(b) << 8 | byte(c) << 16 | byte(d) << 24;
}

// One thread's share of a row: the vectors `first + h * blockDim.x`, as far as they are below
// `end`. With scales by group, each aligned run of `kVectorsPerScaleGroup` lanes holds one group.
class QuantizedShare {
 public:
  __device__ __forceinline__ QuantizedShare(const Quantizer& quantizer, std::uint8_t* row_out,
                                            float* row_scales, std::uint32_t first,
                                            std::uint32_t end)
      : quantizer_(quantizer), out_(row_out), scales_(row_scales), first_(first), end_(end) {}

  // For `Store`. Loaded beside the row's own values, it adds no latency.
  __device__ __forceinline__ float LoadScaleOrBound() const {
    if (quantizer_.is_dynamic) return quantizer_.LoadBound();
    return first_ < end_ ? *scales_ : 1;
  }

  // The whole block calls, with zeros or NaN past `end`. `largest_in_row` reduces over the row.
  template <typename T, int kHeld, typename Reduce>
  __device__ __forceinline__ void Store(const Vector<T, kQuantizedVectorSize> (&held)[kHeld],
                                        float scale_or_bound, Reduce largest_in_row) const {
    float inverses[kHeld];
    if (quantizer_.granularity == Granularity::kGroup) {
#pragma unroll
      for (int h = 0; h < kHeld; ++h) {
        inverses[h] = 1 / ScaleOfGroup(held[h], VectorAt(h), scale_or_bound);
      }
    } else {
      float scale = scale_or_bound;
      if (quantizer_.is_dynamic) {
        scale = quantizer_.ScaleFor(largest_in_row(LargestFinite(held, kHeld)), scale_or_bound);
        if (first_ == 0 && end_ > 0) *scales_ = scale;
      }
#pragma unroll
      for (float& inverse : inverses) inverse = 1 / scale;
    }
    if (quantizer_.is_int8) return StoreBytes<true>(held, inverses);
    StoreBytes<false>(held, inverses);
  }

 private:
  __device__ __forceinline__ std::uint32_t VectorAt(int h) const { return first_ + h * blockDim.x; }

  template <typename Vec>
  __device__ __forceinline__ float ScaleOfGroup(const Vec& values, std::uint32_t vector,
                                                float bound) const {
    float* const address = scales_ + vector / kVectorsPerScaleGroup * quantizer_.scale_stride;
    if (!quantizer_.is_dynamic) return vector < end_ ? *address : 1;
    const float amax = WarpReduce<kVectorsPerScaleGroup>(LargestFinite(&values, 1), Max{});
    const float scale = quantizer_.ScaleFor(amax, bound);
    if (vector < end_ && vector % kVectorsPerScaleGroup == 0) *address = scale;
    return scale;
  }

  template <bool kIsInt8, typename Vec, int kHeld>
  __device__ __forceinline__ void StoreBytes(const Vec (&held)[kHeld],
                                             const float (&inverses)[kHeld]) const {
#pragma unroll
    for (int h = 0; h < kHeld; ++h) {
      float x[kQuantizedVectorSize];
      held[h].ToFloats(x);
#pragma unroll
      for (float& value : x) value *= inverses[h];
      const uint2 bytes{QuantizedWord<kIsInt8>(x[0], x[1], x[2], x[3]),
                        QuantizedWord<kIsInt8>(x[4], x[5], x[6], x[7])};
      if (VectorAt(h) < end_) reinterpret_cast<uint2*>(out_)[VectorAt(h)] = bytes;
    }
  }

  const Quantizer& quantizer_;
  std::uint8_t* out_;
  float* scales_;
  std::uint32_t first_, end_;
};

}  // namespace infini::ops::gpu
