#pragma once

#include <cstdint>

#include "gpu/base/device.h"
#include "primitives/sampling/operands.h"

namespace infini::ops::gpu {

// A block's share of a row below which the cluster's barriers cost more than it saves.
inline constexpr std::int64_t kSmallestShare = 4096;

// For a kernel that reads all of a row again. The larger its clusters, the fewer rows are under
// way, and the more of them are still in a cache.
inline int ClusterSizeForRereading(const Context& context, const sampling::Logits& logits) {
  int size = FactsOf(context).largest_cluster;
  while (size > 1 && logits.vocabulary < size * kSmallestShare) size /= 2;
  return size;
}

}  // namespace infini::ops::gpu
