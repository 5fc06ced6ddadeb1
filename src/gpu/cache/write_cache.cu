// A thread moves one vector or element of a token's key, and the same of its value, where each is
// that wide.

#include "gpu/cache/write_cache.cuh"

namespace infini::ops::gpu {
namespace {

template <typename T, int kSize>
struct Problem {
  CachePlaces places;
  CacheSide<T, kSize> key, value;
  Divisor vectors, heads, steps;  // An item's coordinates, innermost first.
  std::int64_t key_width, value_width, items;
};

template <typename T, int kSize, bool kQuantizes>
__global__ void __launch_bounds__(kItemThreads) WriteCacheKernel(const Problem<T, kSize> problem) {
  ForEachPlannedItem(problem.items, [&](std::int64_t entry) {
    const std::int64_t column = problem.vectors.Split(entry) * kSize;
    const std::int64_t head = problem.heads.Split(entry);
    const std::int64_t step = problem.steps.Split(entry);
    const T* const key_source = problem.key.Source(entry, step, head, column);
    const T* const value_source = problem.value.Source(entry, step, head, column);
    Prefetch(problem.places.IndexAddress(entry));
    const bool has_key = column < problem.key_width, has_value = column < problem.value_width;
    if (has_key) Prefetch(key_source);
    if (has_value) Prefetch(value_source);
    return [=, &problem] {
      const std::int64_t index = problem.places.Index(entry);
      Vector<T, kSize> key{}, value{};
      if (has_key) key = Vector<T, kSize>::Load(key_source);
      if (has_value) value = Vector<T, kSize>::Load(value_source);
      const CachePlace place = problem.places.Locate(index, entry, step);
      if (place.page < 0) return;
      if (has_key) problem.key.template Store<kQuantizes>(place, head, column, key);
      if (has_value) problem.value.template Store<kQuantizes>(place, head, column, value);
    };
  });
}

template <typename T, int kSize>
void LaunchWrite(const Context& context, const WriteCache::Args& args) {
  const Tensor& source = args.key.source;
  const std::int64_t tokens = Dim(source, 0) * Dim(source, 1);
  const std::int64_t key_width = Dim(source, 3), value_width = Dim(args.value.source, 3);
  const std::int64_t vectors = std::max(key_width, value_width) / kSize, heads = Dim(source, 2);
  const Problem<T, kSize> problem{{context, args},
                                  {args.key, args.format},
                                  {args.value, args.format},
                                  Divisor(vectors),
                                  Divisor(heads),
                                  Divisor(Dim(source, 1)),
                                  key_width,
                                  value_width,
                                  tokens * heads * vectors};
  Launch(context,
         args.quantizes() ? WriteCacheKernel<T, kSize, true> : WriteCacheKernel<T, kSize, false>,
         ShapeForItems(problem.items), problem);
}

bool WriteCacheByVector(const Context& context, const WriteCache::Args& args) {
  // Token-minor pages take single elements anyway, and neighbouring lanes then share cache lines.
  const bool moves_vectors = HasVectors(args) && !IsTokenMinor(args);
  DispatchFloat(args.key.source.dtype(), [&](auto zero) {
    using T = decltype(zero);
    if (moves_vectors) return LaunchWrite<T, kVectorSize<T>>(context, args);
    LaunchWrite<T, 1>(context, args);
  });
  return true;
}

INFINI_OPS_GPU_KERNEL(WriteCache, WriteCacheByVector, Level::kPortable,
                      Features(kSlotWrites, WriteCache::Feature::kAppend));

}  // namespace
}  // namespace infini::ops::gpu
