#pragma once

// What the two kernels for heads wider than 256 share on the host. Each thread block of either has
// one tile of 64 rows (see schedule.cuh). Its output is half of a multiprocessor's registers, so
// eight warps each own 16 rows by 256 columns.

#include <functional>

#include "gpu/attention/hidden_nans.h"
#include "gpu/attention/sm80/tile/softmax.cuh"
#include "gpu/attention/sm80/wide/schedule.cuh"
#include "gpu/attention/split.cuh"
#include "gpu/base/index_guard.h"
#include "primitives/attention/attention.h"

namespace infini::ops::gpu::wide {

inline constexpr int kMaxKeyDims = 576;
inline constexpr int kMaxValueDims = 512;
inline constexpr int kHalfDims = kMaxValueDims / 2;

inline constexpr Features kFeatures(kHalfFloats, kFloat8s, attention::kAddressing,
                                    attention::kScoring, Attention::Feature::kMask,
                                    attention::kFinishing);

bool Accepts(const Attention::Args& args);

// What a kernel is given.
struct Call {
  Call(const Context& context, const Attention::Args& attention);

  IndexGuard guard;
  Attention::Args args;
  Plan plan;
  SplitResults splits;
  NanAlarm* alarm = nullptr;  // Null if no hidden NaN can leak.
  bool folds_scale;           // `temperature` is all that the products need.
  bool shares_stages;         // A block of keys holds its values too. If not, they take turns.
  prefill::Temperature temperature;
};

// Gives `call` its scratch memory, has `launch(grid)` start the kernel, and runs what must follow.
void Run(const Context& context, Call& call, const std::function<void(dim3)>& launch);

// As `MergeSplits`, for `bands` whose `max_queries` are those of a band.
void MergeBands(const Context& context, const Attention::Args& bands, const SplitResults& splits);

}  // namespace infini::ops::gpu::wide
