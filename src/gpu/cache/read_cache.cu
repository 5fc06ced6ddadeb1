// A thread reads two vectors or elements of one token's row, one from each half.

#include "primitives/cache/read_cache.h"

#include "gpu/base/index_guard.h"
#include "gpu/base/items.cuh"
#include "gpu/base/vector.cuh"
#include "primitives/cache/write_cache.h"

namespace infini::ops::gpu {
namespace {

template <typename T, typename Stored>
struct Problem {
  RankedView<const Stored, 3> cache;
  RankedView<T, 2> out;
  IndexView<1> slots;
  IndexGuard guard;
  const float* scale;
  Divisor page_size, pairs;
  std::int64_t num_slots, width, items;
};

template <typename T, typename Stored, int kSize>
__global__ void __launch_bounds__(kItemThreads) ReadCacheKernel(const Problem<T, Stored> problem) {
  ForEachPlannedItem(problem.items, [&](std::int64_t token) {
    const std::int64_t first = problem.pairs.Split(token) * kSize;
    Prefetch(problem.slots.AddressOf(token));
    return [=, &problem] {
      const std::int64_t columns[] = {first, first + problem.pairs.value() * kSize};
      std::int64_t page = problem.slots(token);
      const bool exists =
          page != WriteCache::kPaddingSlot && problem.guard.Check(page, problem.num_slots);
      const std::int64_t place = exists ? problem.page_size.Split(page) : 0;
      Vector<Stored, kSize> stored[2] = {};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (!exists || columns[half] >= problem.width) break;
        stored[half] = Vector<Stored, kSize>::Load(problem.cache.At(page, place, columns[half]));
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (columns[half] >= problem.width) break;
        T* const target = problem.out.At(token, columns[half]);
        if constexpr (std::is_same_v<T, Stored>) {
          stored[half].Store(target);
        } else {
          const float scale = exists ? *problem.scale : 0.0F;
          Vector<T, kSize>::Generate([&](int i) {
            return ToFloat(stored[half][i]) * scale;
          }).Store(target);
        }
      }
    };
  });
}

template <typename T, typename Stored, int kSize>
void LaunchRead(const Context& context, const ReadCache::Args& args) {
  const std::int64_t width = Dim(args.out, 1), pairs = CeilDiv<std::int64_t>(width / kSize, 2);
  const Problem<T, Stored> problem{RankedView<const Stored, 3>(args.cache),
                                   RankedView<T, 2>(args.out),
                                   IndexView<1>(args.slots),
                                   IndexGuard(context, "slots"),
                                   args.scale,
                                   Divisor(Dim(args.cache, 1)),
                                   Divisor(pairs),
                                   args.num_slots(),
                                   width,
                                   Dim(args.out, 0) * pairs};
  Launch(context, ReadCacheKernel<T, Stored, kSize>, ShapeForItems(problem.items), problem);
}

bool ReadCacheByVector(const Context& context, const ReadCache::Args& args) {
  args.DispatchTypes([&](auto zero, auto stored) {
    using T = decltype(zero);
    constexpr int kSize = kVectorSize<T>;
    const bool has_vectors = args.out.size(1) % kSize == 0 &&
                             HasAlignedRows(args.cache, kSize * sizeof(stored)) &&
                             HasAlignedRows(args.out, kVectorBytes);
    if (has_vectors) return LaunchRead<T, decltype(stored), kSize>(context, args);
    LaunchRead<T, decltype(stored), 1>(context, args);
  });
  return true;
}

INFINI_OPS_GPU_KERNEL(ReadCache, ReadCacheByVector, Level::kPortable,
                      Features(kFloats, kFloat8s, kIndexTypes));

}  // namespace
}  // namespace infini::ops::gpu
