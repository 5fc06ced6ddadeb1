// Appends keys and values to a cache and turns the queries. 64 threads share a row, which for a
// decode step leaves each of them two elements or so: the cost is one round trip to memory.

#include "primitives/attention/cache_append.h"

#include <cstdint>

#include "gpu/base/index_guard.h"
#include "gpu/base/launch.h"
#include "gpu/base/scratch.h"

namespace infini::ops::gpu {
namespace {

constexpr int kRowThreads = 64;
constexpr int kBlockRows = 4;

template <typename T>
__global__ void __launch_bounds__(kRowThreads* kBlockRows)
    CacheAppendKernel(CacheAppend::Args args, attention::Operand turned, IndexGuard guard) {
  const int64_t rows = args.rows_per_sequence();
  const int first_dim = static_cast<int>(threadIdx.x) % kRowThreads;
  AllowNextKernel();
  WaitForPreviousKernel();
  for (int64_t row = int64_t{blockIdx.x} * kBlockRows + threadIdx.x / kRowThreads;
       row < args.attention.batch * rows; row += int64_t{gridDim.x} * kBlockRows) {
    const attention::Sequence sequence = args.attention.Resolve(row / rows);
    guard.Report(args.DoRow<T>(sequence, row % rows, turned, first_dim, kRowThreads));
  }
}

bool AppendAndAttend(const Context& context, const CacheAppend::Args& args) {
  Attention::Args attention = args.attention;
  const Scratch turned(context, args.turned_size() * kDataTypeToSize.at(attention.dtype));
  attention.q = args.TurnedQueries(turned.data());
  if (attention.HasOutput()) Rehearse<Attention>(context, attention);

  const int64_t blocks = CeilDiv<int64_t>(attention.batch * args.rows_per_sequence(), kBlockRows);
  DispatchFloat(attention.dtype, [&](auto zero) {
    Launch(context, CacheAppendKernel<decltype(zero)>, {GridFor(blocks), kRowThreads * kBlockRows},
           args, attention.q, IndexGuard(context));
  });
  if (attention.HasOutput()) Run<Attention>(context, attention);
  return true;
}

INFINI_OPS_GPU_KERNEL(CacheAppend, AppendAndAttend, Level::kPortable,
                      Features(kFloats, kFloat8s, attention::kAddressing, attention::kScoring,
                               attention::kFinishing, CacheAppend::Feature::kAppend,
                               CacheAppend::Feature::kRotary));

}  // namespace
}  // namespace infini::ops::gpu
