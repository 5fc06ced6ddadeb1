#pragma once

// What a call asks of a kernel. `FeaturesOf(args)`, beside each primitive, gives the features that
// a call uses; a kernel registers with those that it supports; and the table passes over a kernel
// that lacks one. So a new dtype, activation, format or option reaches only kernels that name it.

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "infini/ops/data_type.h"

namespace infini::ops {

enum class FeatureKind : std::int8_t { kDataType, kActivation, kFormat, kOption, kCount };

// An enum holds the options of one primitive, unless it specializes this.
template <typename Enum>
inline constexpr FeatureKind kFeatureKind = FeatureKind::kOption;
template <>
inline constexpr FeatureKind kFeatureKind<DataType> = FeatureKind::kDataType;

// A set of enumerators, up to 64 of each kind.
class Features {
 public:
  constexpr Features() = default;

  // Each part is an enumerator or another set: `Features(kFloats, Attention::Feature::kSinks)`.
  template <typename... Parts>
  constexpr explicit Features(Parts... parts) {
    (Add(parts), ...);
  }

  template <typename Enum, typename = std::enable_if_t<std::is_enum_v<Enum>>>
  constexpr Features& Add(Enum feature) {
    bits_[static_cast<std::size_t>(kFeatureKind<Enum>)] |= std::uint64_t{1}
                                                           << static_cast<int>(feature);
    return *this;
  }

  constexpr Features& Add(const Features& other) {
    for (std::size_t kind = 0; kind < kKinds; ++kind) bits_[kind] |= other.bits_[kind];
    return *this;
  }

  template <typename Part>
  constexpr Features& AddIf(bool is_used, Part part) {
    return is_used ? Add(part) : *this;
  }

  constexpr bool Covers(const Features& used) const {
    std::uint64_t missing = 0;
    for (std::size_t kind = 0; kind < kKinds; ++kind) missing |= used.bits_[kind] & ~bits_[kind];
    return missing == 0;
  }

 private:
  static constexpr auto kKinds = static_cast<std::size_t>(FeatureKind::kCount);

  std::uint64_t bits_[kKinds] = {};
};

// These sets never grow: a new dtype is named by each kernel that has learned it.
inline constexpr Features kHalfFloats(DataType::kFloat16, DataType::kBFloat16);
inline constexpr Features kFloats(kHalfFloats, DataType::kFloat32);
inline constexpr Features kFloat8s(DataType::kFloat8E4M3, DataType::kFloat8E5M2);
inline constexpr Features kSignedIntegers(DataType::kInt8, DataType::kInt16, DataType::kInt32,
                                          DataType::kInt64);
inline constexpr Features kIntegers(kSignedIntegers, DataType::kUInt8, DataType::kUInt16,
                                    DataType::kUInt32, DataType::kUInt64);
inline constexpr Features kComplexNumbers(DataType::kComplex64, DataType::kComplex128);

}  // namespace infini::ops
