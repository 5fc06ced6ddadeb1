// Walks over some strips of packed weights, for every method that reads them.

#pragma once

#include <cstdint>
#include <type_traits>

#include "cpu/base/parallel.h"
#include "cpu/product/method.h"
#include "cpu/product/packed/scales.h"

namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL {

// The vectors that hold a value for each row of a tile.
inline constexpr int kSlices = kTileRows / kLanes;

// One run of a tile's columns. Quads and columns should be named by constants.
template <typename Decoder>
struct WeightRun {
  static constexpr int kGroups = kRunColumns / Decoder::kGroupColumns;

  const typename Decoder::Codes& codes;
  const TileScales& scales;
  int64_t run;

  INFINI_OPS_SIMD_INLINE BitVector Quad(int slice, int quad) const {
    return LoadQuad(codes, slice * kLanes, run, quad);
  }

  INFINI_OPS_SIMD_INLINE ScaleAndOffset Scales(int slice, int group) const {
    const int64_t of_tile = run * kGroups + group;
    return {Load(&scales.scales[of_tile][slice * kLanes]),
            Load(&scales.offsets[of_tile][slice * kLanes])};
  }

  INFINI_OPS_SIMD_INLINE void Decode(int slice, int quad, Vector (&weights)[kQuadColumns]) const {
    const auto [scale, offset] = Scales(slice, quad * kQuadColumns / Decoder::kGroupColumns);
    const BitVector words = Quad(slice, quad);
#pragma GCC unroll 4
    for (int i = 0; i < kQuadColumns; ++i) weights[i] = Decoder::Weight(words, i, scale, offset);
  }
};

// Some whole strips of one matrix, between two columns that are multiples of a run.
struct StripBlock {
  // `lines` must begin a strip.
  StripBlock(const Factor& lines, int64_t begin, int64_t end)
      : format(lines.encoded->lines.factor.format),
        matrix(lines.encoded->lines.factor.At<const std::uint8_t>(lines.encoded->group, 0, 0)),
        first_row(static_cast<int>(lines.encoded->first + lines.first_line)),
        strips(static_cast<int>(CeilDiv<int64_t>(lines.count, kTileRows))),
        first_run(static_cast<int>((lines.first_depth + begin) / kRunColumns)),
        end_run(static_cast<int>(CeilDiv<int64_t>(lines.first_depth + end, kRunColumns))) {}

  const PackedFormat& format;
  const std::uint8_t* matrix;
  int first_row;
  int strips;
  int first_run;
  int end_run;
};

// The part of a tile that lies in a block.
struct TileVisit {
  // Calls `body(weights)` on each `WeightRun`, and prefetches as much as it reads.
  template <typename Decoder, typename Body>
  INFINI_OPS_SIMD_INLINE void ForEachRun(const Body& body) const {
    using Codes = typename Decoder::Codes;
    constexpr int kLines = sizeof(Codes) / kRunsPerTile / kCacheLineBytes + 1;
    const Codes& codes = *reinterpret_cast<const Codes*>(tile);
    for (int64_t run = first_run, end = end_run, next = ahead, step = run_bytes; run < end;
         ++run, next += step) {
#pragma GCC unroll 9
      for (int i = 0; i < kLines; ++i) {
        Prefetch(reinterpret_cast<const char*>(&codes), next + i * kCacheLineBytes);
      }
      body(WeightRun<Decoder>{codes, scales, run});
    }
  }

  TileScales scales;
  const std::uint8_t* tile;
  int64_t first_run;
  int64_t end_run;
  // Of the tile's corner, from the block's.
  int64_t line;
  int64_t run;
  int64_t ahead;      // From the tile to the bytes that are read soon.
  int64_t run_bytes;  // A run's share of the tile.
};

// How to read one layout, and what to do with each tile.
template <typename Task>
struct TileVisitor {
  // `Task::Visit<Decoder>` need exist only for the decoders of the layouts that it is given.
  static TileVisitor For(const PackedFormat& format) {
    return VisitTile(format.layout, [&](auto tag) -> TileVisitor {
      using Tile = TypeOf<decltype(tag)>;
      if constexpr (!std::is_void_v<DecoderFor<Tile>> && Task::template kTakes<DecoderFor<Tile>>) {
        return {ScaleReaderFor(tag, format), Task::template Visit<DecoderFor<Tile>>};
      } else {
        return {};
      }
    });
  }

  ScaleReader read_scales;
  void (*visit)(const TileVisit& visit, const Task& task);
};

// Two ways to keep more cache lines in flight.
struct ReadAhead {
  int streams = 1;  // Ranges of the strips that are read side by side.
  int tiles = 1;    // How far each is prefetched. At least 1, since a tile's scales are at its end.
};

template <typename Task>
void VisitTiles(const StripBlock block, ReadAhead ahead, const Task& task) {
  const auto visitor = TileVisitor<Task>::For(block.format);
  const int64_t tile_bytes = block.format.tile_bytes, strip_bytes = block.format.StripBytes();
  const int first_tile = block.first_run / kRunsPerTile;
  const int end_tile = CeilDiv(block.end_run, kRunsPerTile);
  const int64_t gap_bytes = strip_bytes - (end_tile - first_tile) * tile_bytes;
  const std::uint8_t* const first_strip =
      block.matrix + TilePlace{block.format, block.first_row, 0}.TileOffset();
  const int per_stream = CeilDiv(block.strips, ahead.streams);
  TileVisit visit;
  visit.run_bytes = tile_bytes / kRunsPerTile;
  for (int first = 0; first < per_stream; ++first) {
    for (int index = first_tile; index < end_tile; ++index) {
      visit.ahead = ahead.tiles * tile_bytes + (index + ahead.tiles < end_tile ? 0 : gap_bytes);
      visit.run = index * kRunsPerTile - block.first_run;
      visit.first_run = visit.run < 0 ? -visit.run : 0;
      visit.end_run = Lesser(block.end_run - index * kRunsPerTile, kRunsPerTile);
      for (int strip = first; strip < block.strips; strip += per_stream) {
        const TilePlace corner{block.format, block.first_row + strip * kTileRows,
                               index * kTileColumns};
        visit.tile = first_strip + strip * strip_bytes + index * tile_bytes;
        visit.line = int64_t{strip} * kTileRows;
        visitor.read_scales(block.matrix, corner, visit.tile, visit.scales);
        visitor.visit(visit, task);
      }
    }
  }
}

// Makes a method that needs `y` to begin a strip take any lines, such as a gate's second half.
template <auto kMultiply>
void MultiplyAnyLines(const Factor& x, const Factor& y, int64_t depth, float* sums,
                      int64_t stride) {
  LineSource strips = *y.encoded;
  const int64_t skipped = strips.first % kTileRows, count = skipped + y.count;
  if (skipped == 0) return kMultiply(x, y, depth, sums, stride);
  strips.first -= skipped;
  const int64_t all_stride = (CeilDiv<int64_t>(count, kTileRows) | 1) * kTileRows;
  constexpr int64_t kRowStep = 32;  // No method writes more rows of padding.
  const Scratch<float> all(RoundUp(x.count, kRowStep) * all_stride);
  kMultiply(x, strips.Take(count), depth, all.data(), all_stride);
  for (int64_t i = 0; i < x.count; ++i) {
    __builtin_memcpy(sums + i * stride, &all[i * all_stride + skipped], y.count * sizeof(float));
  }
}

}  // namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL
