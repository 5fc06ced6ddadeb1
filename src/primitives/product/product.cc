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
  if (args.b.format)
    RequireOwnTags({args.b.data, groups.count, args.b.group_stride, args.b.format});
}

}  // namespace infini::ops
