#pragma once

// Which decoder reads which format.

#include <type_traits>

#include "gpu/product/sm80/packed/decoders.cuh"
#include "primitives/product/formats/layouts.h"

namespace infini::ops::gpu::packed {

inline constexpr Features kDecodedLayouts(PackedLayout::kInt4, PackedLayout::kInt5,
                                          PackedLayout::kInt8, PackedLayout::kAffine4,
                                          PackedLayout::kAffine5, PackedLayout::kQ4K,
                                          PackedLayout::kQ5K, PackedLayout::kQ6K,
                                          PackedLayout::kIq4Nl, PackedLayout::kIq4Xs,
                                          PackedLayout::kMxFp4, PackedLayout::kNvFp4,
                                          PackedLayout::kFp8, PackedLayout::kFp8Blocks);

template <typename T, int kBits, typename Body>
__device__ __forceinline__ void VisitIntegerDecoder(const PackedFormat& format, const Body& body) {
  using OfGguf =
      std::conditional_t<kIsHalf<T>, IntegerDecoder<T, kBits, true>, SymmetricBlockDecoder<kBits>>;
  if constexpr (kBits == 5) {
    body(TypeTag<OfGguf>());
  } else if (format.scale_slots == 1) {
    body(TypeTag<IntegerDecoder<T, kBits, false>>());
  } else if (!kIsHalf<T> && format.is_gguf) {
    body(TypeTag<OfGguf>());
  } else {
    body(TypeTag<IntegerDecoder<T, kBits, true>>());
  }
}

// Calls `body` with the `TypeTag` of the format's decoder. A kernel does so around its loop over
// the sum: a kernel for each format would take three times as long to compile.
template <typename T, typename Body>
__device__ __forceinline__ void VisitDecoder(const PackedFormat& format, const Body& body) {
  switch (format.layout) {
    case PackedLayout::kInt4:
      return VisitIntegerDecoder<T, 4>(format, body);
    case PackedLayout::kInt5:
      return VisitIntegerDecoder<T, 5>(format, body);
    case PackedLayout::kInt8:
      return VisitIntegerDecoder<T, 8>(format, body);
    case PackedLayout::kQ4K:
      return body(TypeTag<KQuantDecoder<T, 4>>());
    case PackedLayout::kMxFp4:
      return body(TypeTag<MxFp4Decoder<T>>());
    case PackedLayout::kNvFp4:
      return body(TypeTag<NvFp4Decoder<T>>());
    case PackedLayout::kFp8:
      return body(TypeTag<Fp8Decoder<T>>());
    case PackedLayout::kAffine4:
      return body(TypeTag<AffineDecoder<T, 4>>());
    case PackedLayout::kAffine5:
      return body(TypeTag<AffineDecoder<T, 5>>());
    case PackedLayout::kQ5K:
      return body(TypeTag<KQuantDecoder<T, 5>>());
    case PackedLayout::kQ6K:
      return body(TypeTag<Q6KDecoder<T>>());
    case PackedLayout::kIq4Nl:
      return body(TypeTag<NonLinearDecoder<T, Iq4NlTile>>());
    case PackedLayout::kIq4Xs:
      return body(TypeTag<NonLinearDecoder<T, Iq4XsTile>>());
    case PackedLayout::kFp8Blocks:
      return body(TypeTag<Fp8BlockDecoder<T>>());
  }
}

}  // namespace infini::ops::gpu::packed
