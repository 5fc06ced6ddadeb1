#pragma once

#include <cstdint>
#include <type_traits>

#include "core/float_formats.h"
#include "gpu/base/device.h"

namespace infini::ops::gpu {

// The widest load, and how many elements of a type it holds.
inline constexpr int kVectorBytes = 16;
template <typename T>
inline constexpr int kVectorSize = kVectorBytes / sizeof(T);

// The built-in type that moves `kBytes` in one instruction.
template <int kBytes>
using Word = std::conditional_t<
    kBytes == 16, uint4,
    std::conditional_t<kBytes == 8, uint2,
                       std::conditional_t<kBytes == 4, std::uint32_t,
                                          std::conditional_t<kBytes == 2, std::uint16_t, char>>>>;

// Rounds two floats to a 16-bit `T`, `low` into the low half. Conversions run at a quarter of the
// arithmetic rate, so two in one instruction matter.
template <typename T>
__device__ __forceinline__ std::uint32_t PackPair(float low, float high) {
#ifdef INFINI_OPS_PTX
  std::uint32_t pair;
  if constexpr (std::is_same_v<T, Half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    static_assert(std::is_same_v<T, BFloat16>);
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
#else
  return FromFloat<T>(low).bits | std::uint32_t{FromFloat<T>(high).bits} << 16;
#endif
}

// `kSize` neighbouring elements in registers. Addresses must be aligned to the whole vector.
template <typename T, int kSize>
struct Vector {
  static_assert(sizeof(Word<sizeof(T) * kSize>) == sizeof(T) * kSize);

  __device__ __forceinline__ static Vector Load(const T* address) {
    return {*reinterpret_cast<const decltype(word)*>(address)};
  }

  __device__ __forceinline__ void Store(T* address) const {
#ifdef INFINI_OPS_PTX
    // nvcc takes a `uint4` apart, and often fails to join its four stores again.
    if constexpr (sizeof(word) == sizeof(__int128)) {
      *reinterpret_cast<__int128*>(address) = BitCast<__int128>(word);
      return;
    }
#endif
    *reinterpret_cast<decltype(word)*>(address) = word;
  }

  // `i` must be a constant after unrolling, or the vector moves to local memory.
  __device__ __forceinline__ T operator[](int i) const { return BitCast<Elements>(word).at[i]; }

  __device__ __forceinline__ void ToFloats(float (&floats)[kSize]) const {
    if constexpr (std::is_same_v<T, BFloat16> && kSize % 2 == 0) {
      // By whole words. Halves would each get a register, and be unpacked as soon as they load.
      const auto pairs = BitCast<Pairs>(word);
#pragma unroll
      for (int i = 0; i < kSize / 2; ++i) {
        floats[2 * i] = BitCast<float>(pairs.at[i] << 16);
        floats[2 * i + 1] = BitCast<float>(pairs.at[i] & 0xffff0000);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kSize; ++i) floats[i] = ToFloat((*this)[i]);
    }
  }

  __device__ __forceinline__ static Vector FromFloats(const float (&floats)[kSize]) {
    Elements elements;
    if constexpr (sizeof(T) == 2 && kSize % 2 == 0) {
      std::uint32_t pairs[kSize / 2];
#pragma unroll
      for (int i = 0; i < kSize / 2; ++i) pairs[i] = PackPair<T>(floats[2 * i], floats[2 * i + 1]);
      elements = BitCast<Elements>(pairs);
    } else {
#pragma unroll
      for (int i = 0; i < kSize; ++i) elements.at[i] = FromFloat<T>(floats[i]);
    }
    return {BitCast<decltype(word)>(elements)};
  }

  // Element `i` is `element(i)`: a float is rounded to `T`, and anything else is cast.
  template <typename Element>
  __device__ __forceinline__ static Vector Generate(Element element) {
    if constexpr (std::is_same_v<decltype(element(0)), float>) {
      float floats[kSize];
#pragma unroll
      for (int i = 0; i < kSize; ++i) floats[i] = element(i);
      return FromFloats(floats);
    } else {
      Elements elements;
#pragma unroll
      for (int i = 0; i < kSize; ++i) elements.at[i] = static_cast<T>(element(i));
      return {BitCast<decltype(word)>(elements)};
    }
  }

  Word<sizeof(T) * kSize> word;

 private:
  struct Elements {
    T at[kSize];
  };
  struct Pairs {
    std::uint32_t at[(kSize + 1) / 2];
  };
};

}  // namespace infini::ops::gpu
