#pragma once

// One integer that orders tokens or experts: ascending keys are descending values, the lower id
// first on ties.

#include <cstdint>

#include "core/float_formats.h"

namespace infini::ops {

using OrderKey = std::uint64_t;
inline constexpr OrderKey kLastKey = ~OrderKey{0};

// Reverses the order of floats' bits, and is its own inverse.
INFINI_OPS_HOST_DEVICE std::uint32_t Descending(std::uint32_t bits) {
  return bits >> 31 != 0 ? bits : bits ^ 0x7fffffff;
}

// `value` is neither NaN nor -0.
INFINI_OPS_HOST_DEVICE OrderKey KeyOf(float value, std::uint32_t id) {
  return OrderKey{Descending(BitCast<std::uint32_t>(value))} << 32 | id;
}

INFINI_OPS_HOST_DEVICE std::uint32_t IdOf(OrderKey key) { return static_cast<std::uint32_t>(key); }

INFINI_OPS_HOST_DEVICE float ValueOf(OrderKey key) {
  return BitCast<float>(Descending(static_cast<std::uint32_t>(key >> 32)));
}

}  // namespace infini::ops
