#include "primitives/product/product.h"

#include "core/check.h"
#include "primitives/product/packed_weights.h"

namespace infini::ops {

void RequireValidIndices(const Product::Args& args) {
  const Groups& groups = args.groups;
  for (int64_t group = 0; groups.is_ragged && group < groups.count; ++group) {
    groups.CheckEnd(group, args.m,
                    [](int64_t end, int64_t limit) { RequireIndex("offs", end, limit); });
  }
  for (int64_t group = 0; args.b.format && group < groups.count; ++group) {
    const bool is_empty =
        groups.is_ragged && groups.End(group, args.m) == groups.End(group - 1, args.m);
    if (!is_empty) RequireOwnTag("packed", args.b.format, args.b.At<char>(group, 0, 0), group);
  }
}

}  // namespace infini::ops
