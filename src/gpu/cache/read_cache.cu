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
__device__ __forceinline__ Vector<T, kSize> Decoded(Vector<Stored, kSize> stored,
                                                    [[maybe_unused]] float scale) {
  if constexpr (std::is_same_v<T, Stored>) {
    return stored;
  } else {
    return Vector<T, kSize>::Generate([&](int i) { return ToFloat(stored[i]) * scale; });
  }
}

template <typename T, typename Stored, int kSize>
__global__ void __launch_bounds__(kItemThreads) ReadCacheKernel(const Problem<T, Stored> problem) {
  ForEachPlannedItem(problem.items, [&](std::int64_t token) {
    const std::int64_t first = problem.pairs.Split(token) * kSize;
    Prefetch(problem.slots.AddressOf(token));
    return [=, &problem] {
      const std::int64_t second = first + problem.pairs.value() * kSize;
      const bool has_second = second < problem.width;
      std::int64_t page = problem.slots(token);
      Vector<Stored, kSize> low{}, high{};
      float scale = 0.0F;
      if (page != WriteCache::kPaddingSlot && problem.guard.Check(page, problem.num_slots)) {
        const std::int64_t place = problem.page_size.Split(page);
        low = Vector<Stored, kSize>::Load(problem.cache.At(page, place, first));
        if (has_second) high = Vector<Stored, kSize>::Load(problem.cache.At(page, place, second));
        if constexpr (!std::is_same_v<T, Stored>) scale = *problem.scale;
      }
      Decoded<T>(low, scale).Store(problem.out.At(token, first));
      if (has_second) Decoded<T>(high, scale).Store(problem.out.At(token, second));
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
