#include "infini/ops/embedding.h"

#include <algorithm>
#include <vector>

#include "core/ranked_view.h"
#include "cpu/base/element_runs.h"
#include "cpu/base/kernel.h"
#include "cpu/base/parallel.h"
#include "cpu/base/streaming_stores.h"
#include "primitives/elementwise/limit_row_norms.h"
#include "primitives/elementwise/operators.h"

namespace infini::ops::cpu::baseline {
namespace {

template <typename Visit>
void ForEachCheckedIndex(const Tensor& indices, std::int64_t limit, Visit visit) {
  const StridedSpace<1> space({&indices}, indices.ndim());
  for (std::int64_t token = 0; token < space.count; ++token) {
    const std::int64_t index = LoadIndex(indices.data(), indices.dtype(), space[token][0]);
    RequireIndex("indices", index, limit);
    visit(index);
  }
}

bool GatherRows(const Context& /*context*/, const Embedding::Args& args) {
  const Tensor &weight = args.weight, &indices = args.indices, &out = args.out;
  ForEachCheckedIndex(indices, Dim(weight, 0), [](std::int64_t /*index*/) {});
  const StridedSpace<2> tokens({&indices, &out}, indices.ndim());
  const auto bytes = static_cast<std::int64_t>(out.element_size());
  const std::int64_t width = Dim(weight, 1);
  const auto row_of = [&](std::int64_t token) {
    const std::int64_t row = LoadIndex(indices.data(), indices.dtype(), tokens[token][0]);
    return DataAs<char>(weight) + row * weight.stride(0) * bytes;
  };
  const bool streams = tokens.count * width * bytes >= kLeastStreamedBytes;
  ParallelForBalanced(tokens.count, GrainFor(width), [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t token = begin; token < end; ++token) {
      char* const target = DataAs<char>(out) + tokens[token][1] * bytes;
      if (streams) {
        StreamElements(target, out.stride(-1), row_of(token), weight.stride(1), width, bytes,
                       row_of(std::min(token + 1, end - 1)));
      } else {
        CopyElements(target, out.stride(-1), row_of(token), weight.stride(1), width, bytes);
      }
    }
    if (streams) FinishStreaming();
  });
  return true;
}

INFINI_OPS_CPU_KERNEL(Embedding, GatherRows, Features(kFloats, kIndexTypes));

template <typename T>
void LimitRow(const RankedView<T, 2>& weight, std::int64_t row, std::int64_t width,
              const LimitRowNorms::Limit& limit) {
  double total = limit.Identity();
  for (std::int64_t i = 0; i < width; ++i) {
    total = limit.Combine(total, limit.Term(ToFloat(*weight.At(row, i))));
  }
  const float factor = limit.Finish(total);
  if (factor == 1) return;
  for (std::int64_t i = 0; i < width; ++i) {
    *weight.At(row, i) = FromFloat<T>(ToFloat(*weight.At(row, i)) * factor);
  }
}

bool LimitDistinctRows(const Context& /*context*/, const LimitRowNorms::Args& args) {
  std::vector<std::int64_t> rows;
  ForEachCheckedIndex(args.indices, Dim(args.weight, 0),
                      [&](std::int64_t row) { rows.push_back(row); });
  std::sort(rows.begin(), rows.end());
  const std::int64_t count = std::unique(rows.begin(), rows.end()) - rows.begin();
  const std::int64_t width = Dim(args.weight, 1);
  DispatchFloat(args.weight.dtype(), [&](auto zero) {
    const RankedView<decltype(zero), 2> weight(args.weight);
    ParallelFor(count, GrainFor(width * kCostlyElement), [&](std::int64_t begin, std::int64_t end) {
      for (std::int64_t i = begin; i < end; ++i) LimitRow(weight, rows[i], width, args.limit);
    });
  });
  return true;
}

INFINI_OPS_CPU_KERNEL(LimitRowNorms, LimitDistinctRows, Features(kFloats, kIndexTypes));

}  // namespace
}  // namespace infini::ops::cpu::baseline
