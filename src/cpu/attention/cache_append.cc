#include "primitives/attention/cache_append.h"

#include <cstddef>

#include "core/kernel.h"
#include "cpu/base/parallel.h"
#include "cpu/base/scratch.h"

namespace infini::ops::cpu {
namespace {

bool AppendAndAttend(const Context& context, const CacheAppend::Args& args) {
  Attention::Args attention = args.attention;
  const auto element_size = static_cast<int64_t>(kDataTypeToSize.at(attention.dtype));
  const Scratch<std::byte> turned(args.turned_size() * element_size);
  attention.q = args.TurnedQueries(turned.data());

  const int64_t rows = args.rows_per_sequence();
  DispatchFloat(attention.dtype, [&](auto zero) {
    // A row is scalar work, several times dearer than reading it.
    ParallelFor(attention.batch * rows, GrainFor(int64_t{16} * attention.head_dim),
                [&](int64_t begin, int64_t end) {
                  for (int64_t row = begin; row < end; ++row) {
                    args.DoRow<decltype(zero)>(attention.Resolve(row / rows), row % rows,
                                               attention.q, 0, 1);
                  }
                });
  });
  if (attention.HasOutput()) Run<Attention>(context, attention);
  return true;
}

[[maybe_unused]] const bool kRegistered = RegisterKernel(MakeKernel<CacheAppend, AppendAndAttend>(
    "AppendAndAttend", Device::Type::kCpu, Level::kBaseline,
    Features(kFloats, kFloat8s, attention::kAddressing, attention::kScoring, attention::kFinishing,
             CacheAppend::Feature::kAppend, CacheAppend::Feature::kRotary)));

}  // namespace
}  // namespace infini::ops::cpu
