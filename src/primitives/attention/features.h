#pragma once

// The options of an attention call. The primitives and the public operators share one list, since
// a kernel of either may do the whole of a call.

#include <cstdint>

#include "core/features.h"

namespace infini::ops::attention {

enum class Feature : std::int8_t {
  kRaggedQueries,
  kKeyOffsets,
  kKeyLengths,
  kEntryIds,
  kLeftPads,
  kPages,
  kWindow,  // A causal mask is one too.
  kTopLeft,
  kSoftcap,
  kAlibi,
  kMask,       // Of bool, fp32 or the dtype of the queries.
  kMixedMask,  // Of a 16-bit float that is not the dtype of the queries.
  kSinks,
  kLogSumExp,
  kFloat8Queries,  // With their scale. The weights may then be rounded to fp8 too.
  kAppend,
  kRotary,
  // Only the public operators have these.
  kPaddedQueries,
  kDropout,
};

// A kernel has these if it finds its sequences and keys with `Resolve`, `VisibleKeys` and `Locate`.
inline constexpr Features kAddressing(Feature::kRaggedQueries, Feature::kKeyOffsets,
                                      Feature::kKeyLengths, Feature::kEntryIds, Feature::kLeftPads,
                                      Feature::kPages, Feature::kWindow, Feature::kTopLeft);

// It has these if its scores go through `ApplyScore`,
inline constexpr Features kScoring(Feature::kSoftcap, Feature::kAlibi);

// and these if its rows end in a `FinishedRow`, given their sinks.
inline constexpr Features kFinishing(Feature::kSinks, Feature::kLogSumExp);

inline constexpr Features kMasks(Feature::kMask, Feature::kMixedMask);

constexpr Feature MaskFeature(DataType mask_dtype, DataType query_dtype) {
  const bool is_usual = mask_dtype == DataType::kBool || mask_dtype == DataType::kFloat32 ||
                        mask_dtype == query_dtype;
  return is_usual ? Feature::kMask : Feature::kMixedMask;
}

}  // namespace infini::ops::attention
