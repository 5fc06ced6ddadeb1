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
#if defined(INFINI_OPS_PTX) && __CUDA_ARCH__ >= 860
  if constexpr (sizeof(T) == 2 && kSize == 8) {
    unsigned largest = 0;
    const auto take = [&](unsigned pair) {
      if constexpr (std::is_same_v<T, Half>) {
        asm("fma.rn.f16x2 %1, %1, %2, %1; max.xorsign.abs.f16x2 %0, %0, %1;"
            : "+r"(largest), "+r"(pair)
            : "r"(0));
      } else {
        asm("fma.rn.bf16x2 %1, %1, %2, %1; max.xorsign.abs.bf16x2 %0, %0, %1;"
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
    float pair[2];
    Vector<T, 2>{largest}.ToFloats(pair);
    return fmaxf(fabsf(pair[0]), fabsf(pair[1]));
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

template <bool kIsInt8, typename T>
__device__ __forceinline__ uint2 QuantizedVector(const Vector<T, kQuantizedVectorSize>& values,
                                                 float inverse_scale) {
  float x[kQuantizedVectorSize];
  values.ToFloats(x);
#pragma unroll
  for (float& value : x) value *= inverse_scale;
  return {QuantizedWord<kIsInt8>(x[0], x[1], x[2], x[3]),
          QuantizedWord<kIsInt8>(x[4], x[5], x[6], x[7])};
}

// One thread's share of a row: the vectors `vector_at(h)`, as far as they are below `end`. With
// scales by group, each aligned run of `kVectorsPerScaleGroup` lanes holds whole groups, in order.
template <typename VectorAt>
class QuantizedShare {
 public:
  __device__ __forceinline__ QuantizedShare(const Quantizer& quantizer, std::uint8_t* row_out,
                                            float* row_scales, VectorAt vector_at,
                                            std::uint32_t end)
      : quantizer_(quantizer),
        out_(row_out),
        scales_(row_scales),
        vector_at_(vector_at),
        end_(end) {}

  // For `Store`. Loaded beside the row's own values, it adds no latency.
  __device__ __forceinline__ float LoadScaleOrBound() const {
    if (quantizer_.is_dynamic) return quantizer_.LoadBound();
    return end_ > 0 ? *scales_ : 1;
  }

  // The whole block calls, with zeros past `end`. `largest_in_row` reduces over the row.
  template <typename T, int kHeld, typename Reduce>
  __device__ __forceinline__ void Store(const Vector<T, kQuantizedVectorSize> (&held)[kHeld],
                                        float scale_or_bound, Reduce largest_in_row) const {
    float inverses[kHeld];
    if (quantizer_.granularity == Granularity::kGroup) {
      InvertScalesOfGroups(held, scale_or_bound, inverses);
    } else {
      float scale = scale_or_bound;
      if (quantizer_.is_dynamic) {
        scale = quantizer_.ScaleFor(largest_in_row(LargestFinite(held, kHeld)), scale_or_bound);
        if (vector_at_(0) == 0 && end_ > 0) *scales_ = scale;
      }
#pragma unroll
      for (float& inverse : inverses) inverse = 1 / scale;
    }
    if (quantizer_.is_int8) return StoreBytes<true>(held, inverses);
    StoreBytes<false>(held, inverses);
  }

 private:
  // Lane `h` of each run works out the scale of its group `h`, so the divisions are made once.
  template <typename Vec, int kHeld>
  __device__ __forceinline__ void InvertScalesOfGroups(const Vec (&held)[kHeld], float bound,
                                                       float (&inverses)[kHeld]) const {
    const int lane = static_cast<int>(threadIdx.y * blockDim.x + threadIdx.x) % kWarpSize;
    const int own = lane % kVectorsPerScaleGroup;
    const std::uint32_t first = vector_at_(own) - own;
    const bool has_group = own < kHeld && first < end_;
    float* const address = scales_ + first / kVectorsPerScaleGroup * quantizer_.scale_stride;
    float scale = 1;
    if (quantizer_.is_dynamic) {
      float amax = 0;
#pragma unroll
      for (int h = 0; h < kHeld; ++h) {
        const float of_group = WarpReduce<kVectorsPerScaleGroup>(LargestFinite(&held[h], 1), Max{});
        if (h == own) amax = of_group;
      }
      scale = quantizer_.ScaleFor(amax, bound);
      if (has_group) *address = scale;
    } else if (has_group) {
      scale = *address;
    }
    const float inverse = 1 / scale;
#pragma unroll
    for (int h = 0; h < kHeld; ++h) inverses[h] = __shfl_sync(kAllLanes, inverse, lane - own + h);
  }

  template <bool kIsInt8, typename Vec, int kHeld>
  __device__ __forceinline__ void StoreBytes(const Vec (&held)[kHeld],
                                             const float (&inverses)[kHeld]) const {
#pragma unroll
    for (int h = 0; h < kHeld; ++h) {
      const uint2 bytes = QuantizedVector<kIsInt8>(held[h], inverses[h]);
      if (vector_at_(h) < end_) reinterpret_cast<uint2*>(out_)[vector_at_(h)] = bytes;
    }
  }

  const Quantizer& quantizer_;
  std::uint8_t* out_;
  float* scales_;
  VectorAt vector_at_;
  std::uint32_t end_;
};

}  // namespace infini::ops::gpu
