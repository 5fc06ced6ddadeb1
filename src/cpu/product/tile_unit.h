// The AMX unit of the blocked product. Tiles 0 to 3 hold 32 x 32 sums, 4 and 5 hold 32 lines of
// `x`, and 6 and 7 hold two vectors of lanes of `y`; every tile is 16 x 16 words.

#pragma once

#include <cstdint>

#include "cpu/product/blocked.h"

namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL {

// The operand of `ldtilecfg`.
struct alignas(64) TileConfig {
  uint8_t palette = 1;
  uint8_t reserved[15] = {};
  uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
  uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
};

template <typename WordFormat>
struct TileUnit {
  using Words = WordFormat;
  static constexpr int kPanelLines = 32;
  // Of the panels of 128 to 1024 words tried on Sapphire Rapids, 512 was the fastest by 10%.
  static constexpr int kPanelWords = 512;
  // Up to 64 rows are bound by memory, and 128 words are then up to 15% faster on Emerald Rapids.
  static constexpr int kPanelWordsOfFewLanes = 128;
  static constexpr int kPanelStride = kPanelWords + 16;
  static constexpr int kWordsPerStep = 16;
  // Copying panels costs up to 20% at 16 to 64 rows, and gains nothing at 512.
  static constexpr bool kReadsInPlace = true;
  static constexpr int64_t kMaxLanes = 256;
  static constexpr int64_t kBlockWords = kMaxLanes * kPanelWords;
  static constexpr int64_t kMaxSums = kMaxLanes * 512;
  static constexpr int64_t kLoadCost = 256;

  // Configured anew each time, because other libraries use the tiles on the same threads.
  TileUnit() {
    static constexpr TileConfig kConfig;
    _tile_loadconfig(&kConfig);
  }
  ~TileUnit() { _tile_release(); }
  TileUnit(const TileUnit&) = delete;
  TileUnit& operator=(const TileUnit&) = delete;

// The intrinsics take tile numbers as literals only.
#define INFINI_OPS_TILE_DOT(sums, x, y) \
  if constexpr (Words::kPerWord == 4) { \
    _tile_dpbssd(sums, x, y);           \
  } else {                              \
    _tile_dpbf16ps(sums, x, y);         \
  }

  template <int kVectors>
  static void Multiply(const PanelProduct product, PanelPrefetcher& shared) {
    // GCC does not know that tile loads read memory.
    asm volatile("" ::: "memory");
    PanelPrefetcher prefetcher = shared;  // A copy can live in registers.
    float* upper = product.sums;
    float* lower = upper + 16 * product.sums_stride;
    const int64_t sums_bytes = product.sums_stride * 4;
    const int64_t x_bytes = product.x_stride * 4;
    if (product.accumulate) {
      _tile_loadd(0, upper, sums_bytes);
      _tile_loadd(2, lower, sums_bytes);
      if constexpr (kVectors == 2) {
        _tile_loadd(1, upper + 16, sums_bytes);
        _tile_loadd(3, lower + 16, sums_bytes);
      }
    } else {
      _tile_zero(0);
      _tile_zero(1);
      _tile_zero(2);
      _tile_zero(3);
    }
    for (int64_t word = 0; word < product.num_words; word += kWordsPerStep) {
      // The streaming hint keeps `y` from pushing the lines of `x` out of L1.
      _tile_stream_loadd(6, product.y + word * kLanes, 64);
      _tile_loadd(4, product.x + word, x_bytes);
      INFINI_OPS_TILE_DOT(0, 4, 6)
      _tile_loadd(5, product.x + 16 * product.x_stride + word, x_bytes);
      INFINI_OPS_TILE_DOT(2, 5, 6)
      if constexpr (kVectors == 2) {
        _tile_stream_loadd(7, product.y + product.y_stride + word * kLanes, 64);
        INFINI_OPS_TILE_DOT(1, 4, 7)
        INFINI_OPS_TILE_DOT(3, 5, 7)
      }
      prefetcher.Step();
    }
    _tile_stored(0, upper, sums_bytes);
    _tile_stored(2, lower, sums_bytes);
    if constexpr (kVectors == 2) {
      _tile_stored(1, upper + 16, sums_bytes);
      _tile_stored(3, lower + 16, sums_bytes);
    }
    asm volatile("" ::: "memory");
    shared = prefetcher;
  }

#undef INFINI_OPS_TILE_DOT
};

}  // namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL
