#include "primitives/attention/padding.h"

#include "core/check.h"
#include "core/kernel.h"
#include "cpu/base/parallel.h"

namespace infini::ops::cpu {
namespace {

bool FinishPadding(const Context& /*context*/, const AttentionPadding::Args& args) {
  const int64_t first_token = args.FirstToken();
  if (const attention::BadIndex bad = args.CheckFirstToken(first_token)) {
    RequireIndex(bad.name, bad.value, bad.limit);
  }
  const int64_t first_row = first_token * args.attention.num_heads;
  DispatchFloat(args.attention.dtype, [&](auto zero) {
    ParallelFor(args.num_rows() - first_row, GrainFor(args.attention.value_dim),
                [&](int64_t begin, int64_t end) {
                  for (int64_t row = begin; row < end; ++row) {
                    args.DoRow<decltype(zero)>(first_row + row, 0, 1);
                  }
                });
  });
  return true;
}

[[maybe_unused]] const bool kRegistered =
    RegisterKernel(MakeKernel<AttentionPadding, FinishPadding>(
        "FinishPadding", Device::Type::kCpu, Level::kBaseline,
        Features(kFloats, attention::kFinishing)));

}  // namespace
}  // namespace infini::ops::cpu
