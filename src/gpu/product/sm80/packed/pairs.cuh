#pragma once

// Codes to pairs of 16-bit floats. Memory delivers a weight for every five instructions that a
// multiprocessor can issue, so nothing here converts one value at a time: bits are moved into
// place, two values to a register, and arithmetic does the rest exactly.

#include <cstdint>
#include <type_traits>

#include "core/float_formats.h"
#include "gpu/base/vector.cuh"

namespace infini::ops::gpu::packed {

template <typename T>
inline constexpr bool kIsHalf = std::is_same_v<T, Half>;
template <typename T>
inline constexpr int kMantissaBits = kIsHalf<T> ? 10 : 7;
template <typename T>
inline constexpr int kExponentBias = kIsHalf<T> ? 15 : 127;

__device__ constexpr uint32_t Twice(uint32_t bits) { return bits * 0x10001; }

template <typename T>
__device__ constexpr uint32_t PowerOfTwo(int exponent) {
  return Twice((exponent + kExponentBias<T>) << kMantissaBits<T>);
}

inline constexpr uint32_t kSigns = 0x80008000;

template <typename T>
__device__ __forceinline__ uint32_t Fma(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t result;
  if constexpr (kIsHalf<T>) {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  } else {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  }
  return result;
}

// Before Hopper, `fma` is the only arithmetic on bf16.
template <typename T>
__device__ __forceinline__ uint32_t Multiply(uint32_t a, uint32_t b) {
  return Fma<T>(a, b, kSigns);
}

// Element `index` of a pair, twice. Written so, it costs no instruction.
__device__ __forceinline__ uint32_t Broadcast(uint32_t pair, int index) {
  uint32_t both;
  if (index == 0) {
    asm("{ .reg .b16 l, h; mov.b32 {l, h}, %1; mov.b32 %0, {l, l}; }" : "=r"(both) : "r"(pair));
  } else {
    asm("{ .reg .b16 l, h; mov.b32 {l, h}, %1; mov.b32 %0, {h, h}; }" : "=r"(both) : "r"(pair));
  }
  return both;
}

// `bits & mask | other`. Given two constants, the compiler would make it two instructions.
__device__ __forceinline__ uint32_t MaskOr(uint32_t bits, uint32_t mask, uint32_t other) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(bits), "r"(mask), "r"(other));
  return result;
}

__device__ __forceinline__ uint32_t ShiftLeft(uint32_t bits, int count) {
  return count >= 0 ? bits << count : bits >> -count;
}

// Unsigned integers of up to 8 bits, left where they are in the low byte of each half. In fp16 they
// are the end of the mantissa of 1024. bf16 has too few bits for that, but its denormals and first
// binade are the multiples of 2^-133. With `kHasNibbles`, those of row 1 are high nibbles, which
// spares two shifts in three.
template <typename T, bool kHasNibbles>
struct Integers {
  // `Minus` comes out too small by this.
  static constexpr float kDeficit = kIsHalf<T> ? 1 : 0x1p6F;

  __device__ static constexpr int FirstBit(int row) { return kHasNibbles ? 4 * row : 0; }

  __device__ __forceinline__ static uint32_t Of(uint32_t bits, uint32_t mask, int row) {
    const uint32_t both = Twice(mask << FirstBit(row));
    return kIsHalf<T> ? MaskOr(bits, both, PowerOfTwo<T>(10 - FirstBit(row))) : bits & both;
  }

  // What `Minus` takes for the zero points of two rows, each in the low byte of a half.
  __device__ __forceinline__ static uint32_t Offsets(uint32_t zero_points) {
    if constexpr (kIsHalf<T>) {
      constexpr uint32_t kNoneAnd960 = 0x6380'0000;  // Row 1 counts from 64.
      return Fma<T>(zero_points | PowerOfTwo<T>(10), PowerOfTwo<T>(0) | kSigns,
                    kHasNibbles ? kNoneAnd960 : 0);
    } else {
      return Multiply<T>(zero_points, PowerOfTwo<T>(127) | kSigns);
    }
  }

  __device__ __forceinline__ static uint32_t Minus(uint32_t integers, uint32_t offsets, int row) {
    return Fma<T>(integers, PowerOfTwo<T>(kIsHalf<T> ? 0 : 127 - FirstBit(row)),
                  Broadcast(offsets, row));
  }
};

// `__byte_perm` on one word, where 8 added to a selector asks for that byte's sign, eight times.
__device__ __forceinline__ uint32_t BytesOrSigns(uint32_t bytes, uint32_t selectors) {
  uint32_t result;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(result) : "r"(bytes), "r"(selectors));
  return result;
}

// Sets the top bit of those of four e4m3 that are NaN.
__device__ __forceinline__ uint32_t MarkFp8NaNs(uint32_t bytes) {
  return (bytes & 0x7f7f7f7f) + 0x01010101;
}

// The e4m3 in bytes `low` and `high`, exactly. One is NaN only if its byte of `*marks` says so.
template <typename T>
__device__ __forceinline__ uint32_t WidenFp8(uint32_t bytes, int low, int high,
                                             const uint32_t* marks) {
  constexpr int kBody = kMantissaBits<T> - 3;
  const uint32_t places = low * 0x11 + high * 0x1100;
  const uint32_t extended = BytesOrSigns(bytes, places | 0x8080) << kBody;
  const uint32_t nans = marks ? BytesOrSigns(*marks, places | 0x8888) : 0;
  return Multiply<T>(MaskOr(extended, kSigns | Twice(0x7f << kBody), nans),
                     PowerOfTwo<T>(kExponentBias<T> - 7));
}

template <typename From>
__device__ __forceinline__ float2 ToFloats(uint32_t pair) {
  return {ToFloat(From{static_cast<uint16_t>(pair)}),
          ToFloat(From{static_cast<uint16_t>(pair >> 16)})};
}

template <typename T>
__device__ __forceinline__ uint32_t Round(float2 floats) {
  return PackPair<T>(floats.x, floats.y);
}

template <typename T, typename From>
__device__ __forceinline__ uint32_t Convert(uint32_t pair) {
  if constexpr (std::is_same_v<T, From>) return pair;
  return Round<T>(ToFloats<From>(pair));
}

}  // namespace infini::ops::gpu::packed
