// `cat` of contiguous tensors, in one pass over the output. Other calls are lowered to one copy for
// each tensor.

#include "infini/ops/cat.h"

#include <algorithm>
#include <cstring>

#include "cpu/base/element_runs.h"
#include "cpu/base/kernel.h"
#include "cpu/base/parallel.h"
#include "cpu/base/streaming_stores.h"
#include "primitives/elementwise/any_element.h"
#include "primitives/elementwise/operators.h"

namespace infini::ops::cpu::baseline {
namespace {

bool CatContiguous(const Context& /*context*/, const Cat::Args& args) {
  const auto is_contiguous = [](const Value& value) { return value.tensor().IsContiguous(); };
  const Tensor& out = args.out;
  if (!out.IsContiguous() ||
      !std::all_of(args.tensors.begin(), args.tensors.end(), is_contiguous)) {
    return false;
  }
  // Every tensor is the same number of rows, and a row of the output is one of each.
  std::int64_t rows = 1;
  for (std::size_t dim = 0; dim < RequireDimension("dim", args.dim, out); ++dim)
    rows *= Dim(out, dim);
  const auto count = static_cast<std::int64_t>(out.numel());
  const auto bytes = static_cast<std::int64_t>(out.element_size());
  const std::int64_t row_size = count / rows;
  const bool streams = count * bytes >= kLeastStreamedBytes;

  // Every part walks the whole list, so a long list gets long parts.
  const std::int64_t grain =
      std::max(GrainFor(1), 256 * static_cast<std::int64_t>(args.tensors.size()));
  ParallelForBalanced(count, grain, [&](std::int64_t begin, std::int64_t end) {
    std::int64_t column = 0;
    for (const Value& value : args.tensors) {
      const std::int64_t width = static_cast<std::int64_t>(value.tensor().numel()) / rows;
      for (std::int64_t row = begin / row_size; width > 0 && row * row_size < end; ++row) {
        const std::int64_t start = row * row_size + column;
        const std::int64_t first = std::max(start, begin), last = std::min(start + width, end);
        if (first >= last) continue;
        char* const target = DataAs<char>(out) + first * bytes;
        const char* const source =
            DataAs<char>(value.tensor()) + (row * width + first - start) * bytes;
        if (streams) {
          StreamElements(target, 1, source, 1, last - first, bytes, source + kReadAheadBytes);
        } else {
          std::memcpy(target, source, (last - first) * bytes);
        }
      }
      column += width;
    }
    if (streams) FinishStreaming();
  });
  return true;
}

INFINI_OPS_CPU_KERNEL(Cat, CatContiguous, kElementTypes);

}  // namespace
}  // namespace infini::ops::cpu::baseline
