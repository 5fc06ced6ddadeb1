// Clears the rows that pad a ragged batch, 32 threads to a row. Only the device knows how many
// there are, and often there are none, so a small grid loops over them.

#include "primitives/attention/padding.h"

#include <algorithm>
#include <cstdint>

#include "gpu/base/index_guard.h"
#include "gpu/base/launch.h"

namespace infini::ops::gpu {
namespace {

constexpr int kRowThreads = 32;
constexpr int kBlockRows = 8;

template <typename T>
__global__ void __launch_bounds__(kRowThreads* kBlockRows)
    PaddingKernel(AttentionPadding::Args args, IndexGuard guard) {
  AllowNextKernel();
  WaitForPreviousKernel();
  const int64_t first_token = args.FirstToken();
  if (const attention::BadIndex bad = args.CheckFirstToken(first_token)) return guard.Report(bad);
  const int64_t own_row = int64_t{blockIdx.x} * kBlockRows + threadIdx.x / kRowThreads;
  for (int64_t row = first_token * args.attention.num_heads + own_row; row < args.num_rows();
       row += int64_t{gridDim.x} * kBlockRows) {
    args.DoRow<T>(row, static_cast<int>(threadIdx.x) % kRowThreads, kRowThreads);
  }
}

bool FinishPadding(const Context& context, const AttentionPadding::Args& args) {
  const int64_t blocks = std::min<int64_t>(CeilDiv<int64_t>(args.num_rows(), kBlockRows),
                                           FactsOf(context).multiprocessors);
  DispatchFloat(args.attention.dtype, [&](auto zero) {
    Launch(context, PaddingKernel<decltype(zero)>, {GridFor(blocks), kRowThreads * kBlockRows},
           args, IndexGuard(context));
  });
  return true;
}

INFINI_OPS_GPU_KERNEL(AttentionPadding, FinishPadding, Level::kPortable,
                      Features(kFloats, attention::kFinishing));

}  // namespace
}  // namespace infini::ops::gpu
