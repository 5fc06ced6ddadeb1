// `cat` of contiguous tensors, in one pass over the output. Other calls are lowered to one copy for
// each tensor.

#include "infini/ops/cat.h"

#include <algorithm>
#include <cstring>

#include "cpu/kernel.h"
#include "cpu/parallel.h"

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

  ParallelFor(count, GrainFor(1), [&](std::int64_t begin, std::int64_t end) {
    std::int64_t column = 0;
    for (const Value& value : args.tensors) {
      const std::int64_t width = static_cast<std::int64_t>(value.tensor().numel()) / rows;
      for (std::int64_t row = begin / row_size; width > 0 && row * row_size < end; ++row) {
        const std::int64_t start = row * row_size + column;
        const std::int64_t first = std::max(start, begin), last = std::min(start + width, end);
        if (first >= last) continue;
        std::memcpy(DataAs<char>(out) + first * bytes,
                    DataAs<char>(value.tensor()) + (row * width + first - start) * bytes,
                    (last - first) * bytes);
      }
      column += width;
    }
  });
  return true;
}

INFINI_OPS_CPU_KERNEL(Cat, CatContiguous);

}  // namespace
}  // namespace infini::ops::cpu::baseline
