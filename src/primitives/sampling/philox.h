#pragma once

// Philox4x32-10 (Salmon and others, "Parallel random numbers: as easy as 1, 2, 3", 2011).

#include <cstdint>

#include "core/float_formats.h"

namespace infini::ops {

struct PhiloxBlock {
  std::uint64_t low;   // Words 0 and 1.
  std::uint64_t high;  // Words 2 and 3.
};

INFINI_OPS_HOST_DEVICE constexpr PhiloxBlock Philox(std::uint64_t key, PhiloxBlock counter) {
  constexpr std::uint64_t kWord = 0xffffffff;
  std::uint64_t key0 = key & kWord;
  std::uint64_t key1 = key >> 32;
  for (int round = 0; round < 10; ++round) {
    const std::uint64_t product0 = 0xd2511f53 * (counter.low & kWord);
    const std::uint64_t product1 = 0xcd9e8d57 * (counter.high & kWord);
    counter = {product1 << 32 | (product1 >> 32 ^ counter.low >> 32 ^ key0),
               product0 << 32 | (product0 >> 32 ^ counter.high >> 32 ^ key1)};
    key0 = (key0 + 0x9e3779b9) & kWord;
    key1 = (key1 + 0xbb67ae85) & kWord;
  }
  return counter;
}

// The paper's known answers, the last for the digits of pi.
static_assert(Philox(0, {0, 0}).low == 0xe169c58d'6627e8d5);
static_assert(Philox(~0ULL, {~0ULL, ~0ULL}).high == 0x6d5451fd'a20bc7c6);
static_assert(Philox(0x299f31d0'a4093822, {0x85a308d3'243f6a88, 0x03707344'13198a2e}).low ==
              0x94fdcceb'd16cfe09);

}  // namespace infini::ops
