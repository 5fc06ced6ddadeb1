#include "primitives/product/packed_weights.h"

#include <algorithm>
#include <numeric>

#include "core/bad_index.h"

namespace infini::ops {

int RepackWeights::Args::SpanColumns() const {
  if (checkpoint.source != Checkpoint::Source::kFloats) return kTileColumns;
  const int64_t whole_groups = std::lcm<int64_t, int64_t>(packed.format.group_size, kTileColumns);
  return static_cast<int>(std::min<int64_t>(whole_groups, packed.format.k));
}

void RequireOwnTag(std::string_view name, const PackedFormat& format, const void* matrix,
                   int64_t expert) {
  if (!format.IsTagOf(matrix)) Fail(Error::Kind::kBadIndex, DescribeForeignTag(name, expert));
}

void RequireOwnTags(const PackedMatrices& packed) {
  for (int64_t expert = 0; expert < packed.count; ++expert) {
    RequireOwnTag("packed", packed.format, packed[expert], expert);
  }
}

}  // namespace infini::ops
