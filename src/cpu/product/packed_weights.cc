// Packs weights a strip at a time and decodes them a row at a time, in any layout.

#include "primitives/product/packed_weights.h"

#include <algorithm>
#include <cstring>

#include "core/bad_index.h"
#include "cpu/base/kernel.h"
#include "cpu/base/parallel.h"
#include "primitives/product/formats/readers.h"

namespace infini::ops::cpu::baseline {
namespace {

// A stable counting sort, which calls `put(position, column)` and throws on a bad `g_idx`.
template <typename Put>
void SortColumns(const RepackWeights::Args& args, int64_t expert, const Put& put) {
  const PackedFormat& format = args.packed.format;
  const int groups = CeilDiv(format.k, format.group_size);
  const Scratch<int> counts(groups);
  std::fill_n(counts.data(), groups, 0);
  for (int column = 0; column < format.k; ++column) {
    const int group = args.GroupOfColumn(expert, column);
    RequireIndex("g_idx", group, groups);
    const int position = args.SortedPosition(group, counts[group]++);
    if (position < 0) Fail(Error::Kind::kBadIndex, DescribeCrowdedGroup("g_idx", group));
    put(position, column);
  }
}

// Writes all of a matrix but its strips.
void BeginMatrix(const RepackWeights::Args& args, int64_t expert) {
  const PackedFormat& format = args.packed.format;
  std::uint8_t* const matrix = args.packed[expert];
  std::fill_n(matrix, kHeaderBytes, 0);
  std::memcpy(matrix, &format.tag, sizeof(format.tag));
  std::fill(matrix + format.TrailerOffset(), matrix + args.matrix_bytes, 0);
  if (!format.is_permuted) return;
  std::int32_t* const sorted = args.SortedColumns(expert);
  SortColumns(args, expert, [&](int position, int column) { sorted[position] = column; });
}

// `args` is a copy, which the compiler need not load again after each store to a tile.
template <typename Reader>
void PackStrip(const RepackWeights::Args args, int64_t expert, int strip) {
  const PackedFormat& format = args.packed.format;
  const TilePlace first{format, strip * kTileRows, 0};
  std::fill_n(args.packed[expert] + first.TileOffset(), format.StripBytes(), 0);
  const int span = args.SpanColumns();
  for (int column = 0; column < format.k; column += span) {
    for (int pair = 0; pair < RepackWeights::kRowPairs; ++pair) {
      args.PackSpan<Reader>(expert, strip, pair, column, span);
    }
  }
}

// One row of whole tiles and whole blocks. Unrolled, so that every offset and shift is a constant.
template <typename Tile, int kColumns>
[[gnu::always_inline]] inline void CopyBlocks(const PackedFormat& format,
                                              const std::uint8_t* blocks, int row, int columns,
                                              std::uint8_t* tiles) {
  using Stored = gguf::Type<Tile>;
  constexpr int kStep = 32;
#pragma GCC unroll 8
  for (int column = 0; column < kColumns; column += kStep) {
    if (Stored::kWeights < kColumns && column >= columns) return;
    const gguf::Block block{blocks + column / Stored::kWeights * Stored::kBytes, 1};
    const int element = column % Stored::kWeights;
    Tile& tile = *reinterpret_cast<Tile*>(tiles + column / kTileColumns * format.tile_bytes);
    std::uint32_t quads[kStep / kQuadColumns];
#pragma GCC unroll 8
    for (int i = 0; i < kStep / kQuadColumns; ++i) {
      quads[i] = Stored::Codes(block, element + i * kQuadColumns);
    }
#pragma GCC unroll 8
    for (int i = 0; i < kStep / kQuadColumns; ++i) {
      tile.codes.WriteQuad(row, column % kTileColumns / kQuadColumns + i, quads[i]);
    }
    Stored::CopyScales(block, element, {format, row, column}, tile);
    if constexpr (std::is_same_v<Tile, Q6KTile>) {
      Stored::CopyScales(block, element + kPackedRun, {format, row, column + kPackedRun}, tile);
    }
  }
}

// `PackStrip` for GGUF rows that are contiguous, a word at a time. A model's first token waits for
// this.
template <typename Tile>
void PackGgufStrip(const RepackWeights::Args args, int64_t expert, int strip) {
  using Stored = gguf::Type<Tile>;
  constexpr int kColumns = std::max(kTileColumns, Stored::kWeights);
  constexpr int kSourceBytes = kColumns / Stored::kWeights * Stored::kBytes;
  // What is true of every such format, as constants.
  PackedFormat format = args.packed.format;
  format.is_for_cpu = true;
  format.scale_slots = kTileColumns / 32;

  const MatrixView& weight = args.checkpoint.weight;
  const int first_row = strip * kTileRows, rows = std::min(kTileRows, format.n - first_row);
  const auto* blocks = weight.At<const std::uint8_t>(expert, first_row, 0);
  for (int column = 0; column < format.k; column += kColumns, blocks += kSourceBytes) {
    std::uint8_t* const tiles =
        args.packed[expert] + TilePlace{format, first_row, column}.TileOffset();
    std::fill_n(tiles, kColumns / kTileColumns * format.tile_bytes, 0);
    for (int row = 0; row < rows; ++row) {
      const std::uint8_t* const own = blocks + row * weight.row_stride;
      for (int offset = 0; offset < kSourceBytes; offset += kCacheLineBytes) {
        __builtin_prefetch(own + kTileRows * weight.row_stride + offset, 0, 2);
      }
      CopyBlocks<Tile, kColumns>(format, own, row, format.k - column, tiles);
    }
  }
}

using StripPacker = void (*)(RepackWeights::Args args, int64_t expert, int strip);

template <typename Reader>
StripPacker PackerFor(TypeTag<Reader> /*reader*/, const Checkpoint& /*stored*/) {
  return PackStrip<Reader>;
}

template <typename Tile>
StripPacker PackerFor(TypeTag<gguf::Reader<Tile>> /*reader*/, const Checkpoint& stored) {
  return stored.weight.column_stride == 1 ? PackGgufStrip<Tile> : PackStrip<gguf::Reader<Tile>>;
}

bool RepackByStrip(const Context& /*context*/, const RepackWeights::Args& args) {
  const PackedFormat& format = args.packed.format;
  const int64_t experts = args.packed.count, strips = CeilDiv(format.n, kTileRows);
  for (int64_t expert = 0; format.is_permuted && expert < experts; ++expert) {
    SortColumns(args, expert, [](int /*position*/, int /*column*/) {});
  }
  for (int64_t expert = 0; expert < experts; ++expert) BeginMatrix(args, expert);
  StripPacker pack_strip = nullptr;
  VisitReader(format, args.checkpoint.source,
              [&](auto reader) { pack_strip = PackerFor(reader, args.checkpoint); });
  const int64_t grain = GrainFor(int64_t{kTileRows} * format.k);
  ParallelFor(experts * strips, grain, [&](int64_t begin, int64_t end) {
    for (int64_t strip = begin; strip < end; ++strip) {
      pack_strip(args, strip / strips, static_cast<int>(strip % strips));
    }
  });
  return true;
}

// Not inlined, so that the dtypes share it.
[[gnu::noinline]] void DecodeRunAt(const PackedFormat& format, const void* matrix, int64_t row,
                                   int first, float (&weights)[kPackedRun]) {
  DecodeWeights(format, matrix, row, first, weights);
}

template <typename T>
void DecodeRow(const PackedMatrices& packed, int64_t position, T* out, int64_t stride) {
  const PackedFormat format = packed.format;
  const std::uint8_t* const matrix = packed[position / format.n];
  const int64_t row = position % format.n;
  for (int first = 0; first < format.k; first += kPackedRun) {
    float weights[kPackedRun];
    DecodeRunAt(format, matrix, row, first, weights);
    for (int i = 0; i < std::min(kPackedRun, format.k - first); ++i) {
      out[format.ColumnAt(matrix, first + i) * stride] = FromFloat<T>(weights[i]);
    }
  }
}

bool DecodeByRow(const Context& /*context*/, const DecodeRows::Args& args) {
  const StridedSpace<2> rows = args.Rows();
  const auto row_at = [&](int64_t position) {
    if (args.indices == nullptr) return position;
    return LoadIndex(args.indices->data(), args.indices->dtype(),
                     rows[position][DecodeRows::kIndices]);
  };
  RequireOwnTags(args.packed);
  for (int64_t position = 0; args.indices != nullptr && position < rows.count; ++position) {
    RequireIndex("indices", row_at(position), args.packed.format.n);
  }
  DispatchFloat(args.out.dtype(), [&](auto zero) {
    ParallelFor(rows.count, GrainFor(args.packed.format.k), [&](int64_t begin, int64_t end) {
      for (int64_t position = begin; position < end; ++position) {
        DecodeRow(args.packed, row_at(position),
                  DataAs<decltype(zero)>(args.out) + rows[position][DecodeRows::kOut],
                  args.out.stride(-1));
      }
    });
  });
  return true;
}

INFINI_OPS_CPU_KERNEL(RepackWeights, RepackByStrip, kVisitedLayouts);
INFINI_OPS_CPU_KERNEL(DecodeRows, DecodeByRow, Features(kVisitedLayouts, kFloats));

}  // namespace
}  // namespace infini::ops::cpu::baseline
