// `cat` with one launch for every 16 tensors, where each is evenly spaced rows of aligned vectors,
// in itself and in the output. Other calls are lowered to one copy for each tensor.

#include "infini/ops/cat.h"

#include <optional>
#include <vector>

#include "gpu/base/items.cuh"
#include "gpu/base/vector.cuh"
#include "primitives/elementwise/any_element.h"
#include "primitives/elementwise/operators.h"

namespace infini::ops::gpu {
namespace {

using Bytes = Word<kVectorBytes>;

// Sizes and strides count vectors.
struct Part {
  const Bytes* source;
  Bytes* target;
  std::int64_t source_stride, target_stride;
  Divisor width{0};
  std::int64_t size;
};

constexpr int kPartsPerLaunch = 16;

struct Batch {
  Part parts[kPartsPerLaunch];
  std::int64_t items = 0;
};

__global__ void __launch_bounds__(kItemThreads) CatKernel(const Batch batch) {
  ForEachPlannedItem(batch.items, [&](std::int64_t row) {
    int index = 0;
#pragma unroll 1
    for (; row >= batch.parts[index].size; ++index) row -= batch.parts[index].size;
    const Part& part = batch.parts[index];
    const std::int64_t column = part.width.Split(row);
    const Bytes* const source = part.source + row * part.source_stride + column;
    Bytes* const target = part.target + row * part.target_stride + column;
    Prefetch(source);
    return [=] { *target = *source; };
  });
}

std::optional<Part> Describe(const Tensor& source, const Tensor& target) {
  const StridedSpace<2> space({&source, &target}, source.ndim());
  const auto size = static_cast<std::int64_t>(kVectorBytes / source.element_size());
  const auto& row = space.dimensions[0];
  const auto rows = space.rank == 1 ? StridedSpace<2>::Dimension{1, {}} : space.dimensions[1];
  const auto addresses = reinterpret_cast<std::uintptr_t>(source.data()) |
                         reinterpret_cast<std::uintptr_t>(target.data());
  if (space.rank > 2 || row.strides[0] != 1 || row.strides[1] != 1 ||
      addresses % kVectorBytes != 0 || (row.size | rows.strides[0] | rows.strides[1]) % size != 0) {
    return std::nullopt;
  }
  return Part{DataAs<Bytes>(source),  DataAs<Bytes>(target),    rows.strides[0] / size,
              rows.strides[1] / size, Divisor(row.size / size), space.count / size};
}

bool CatInBatches(const Context& context, const Cat::Args& args) {
  std::vector<Batch> batches;
  std::int64_t start = 0, count = 0;
  for (const Value& value : args.tensors) {
    const Tensor& tensor = value.tensor();
    if (tensor.numel() == 0) continue;
    const std::int64_t length = Dim(tensor, args.dim);
    const std::optional<Part> part = Describe(tensor, Narrow(args.out, args.dim, start, length));
    if (!part) return false;
    if (count % kPartsPerLaunch == 0) batches.emplace_back();
    batches.back().parts[count++ % kPartsPerLaunch] = *part;
    batches.back().items += part->size;
    start += length;
  }
  for (const Batch& batch : batches) Launch(context, CatKernel, ShapeForItems(batch.items), batch);
  return true;
}

INFINI_OPS_GPU_KERNEL(Cat, CatInBatches, Level::kPortable, kElementTypes);

}  // namespace
}  // namespace infini::ops::gpu
