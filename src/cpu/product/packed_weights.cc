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

bool RepackByStrip(const Context& /*context*/, const RepackWeights::Args& args) {
  const PackedFormat& format = args.packed.format;
  const int64_t experts = args.packed.count, strips = CeilDiv(format.n, kTileRows);
  for (int64_t expert = 0; format.is_permuted && expert < experts; ++expert) {
    SortColumns(args, expert, [](int /*position*/, int /*column*/) {});
  }
  for (int64_t expert = 0; expert < experts; ++expert) BeginMatrix(args, expert);
  void (*pack_strip)(RepackWeights::Args, int64_t, int) = nullptr;
  VisitReader(format, args.checkpoint.source,
              [&](auto reader) { pack_strip = PackStrip<TypeOf<decltype(reader)>>; });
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
