// A token's first threads each turn one group of a query or key head, and cache it if it is a
// key's. The rest each cache one vector of a value, and of the key if it lies past what turns.

#include "gpu/rotate_heads.cuh"
#include "gpu/write_cache.cuh"

namespace infini::ops::gpu {
namespace {

template <typename T>
struct Problem {
  Rotation<T, kVectorSize<T>> rotation;
  CachePlaces places;
  CacheSide<T, kVectorSize<T>> key, value;
  Divisor token_items, groups, vectors;
  std::int64_t turning_items;  // Of one token.
  std::int64_t turning_width;
  std::int64_t query_heads;
  std::int64_t slots;
  std::int64_t items;
};

template <typename T, bool kQuantizes>
__global__ void __launch_bounds__(kItemThreads) RotateAndCacheKernel(const Problem<T> problem) {
  ForEachItem(problem.items, [&](std::int64_t token) {
    std::int64_t head = problem.token_items.Split(token);
    const std::int64_t slot =
        token < problem.slots ? problem.places.Index(token) : WriteCache::kPaddingSlot;
    if (head < problem.turning_items) {
      const std::int64_t group_index = problem.groups.Split(head);
      const auto group = problem.rotation.Turn(0, token, head, group_index);
      if (head < problem.query_heads) return;
      const CachePlace place = problem.places.Locate(slot, token, 0);
      if (place.page < 0) return;
#pragma unroll
      for (int v = 0; v < 2; ++v) {
        problem.key.template Store<kQuantizes>(place, head - problem.query_heads, group.columns[v],
                                               group.vectors[v]);
      }
      return;
    }
    head -= problem.turning_items;
    const std::int64_t column = problem.vectors.Split(head) * kVectorSize<T>;
    if (token >= problem.slots) return;
    const auto value = problem.value.Load(token, 0, head, column);
    const CachePlace place = problem.places.Locate(slot, token, 0);
    if (place.page < 0) return;
    problem.value.template Store<kQuantizes>(place, head, column, value);
    if (column < problem.turning_width) return;
    problem.key.template Store<kQuantizes>(place, head, column,
                                           problem.key.Load(token, 0, head, column));
  });
}

template <typename T>
void LaunchFused(const Context& context, const RotateHeads::Args& turn,
                 const WriteCache::Args& write) {
  const std::int64_t groups = Dim(turn.cos, 1) / kVectorSize<T>;
  const std::int64_t vectors = Dim(write.value.source, 3) / kVectorSize<T>;
  const std::int64_t query_heads = Dim(turn.query, 2), kv_heads = Dim(turn.key, 2);
  const std::int64_t turning_items = (query_heads + kv_heads) * groups;
  const std::int64_t token_items = turning_items + kv_heads * vectors;
  const Problem<T> problem{{context, turn},           {context, write},
                           {write.key, write.format}, {write.value, write.format},
                           Divisor(token_items),      Divisor(groups),
                           Divisor(vectors),          turning_items,
                           Dim(turn.key, 3),          query_heads,
                           Dim(write.indices, 0),     Dim(turn.query, 1) * token_items};
  Launch(context,
         write.quantizes() ? RotateAndCacheKernel<T, true> : RotateAndCacheKernel<T, false>,
         ShapeForItems(problem.items), problem);
}

bool RotateAndCacheByGroup(const Context& context, const RotaryEmbeddingAndCache::Args& args) {
  const RotateHeads::Args turn = RotationOf(args);
  const WriteCache::Args write = CacheWriteOf(args);
  if (!HasVectors(turn) || !HasVectors(write)) return false;
  DispatchFloat(args.query.dtype(),
                [&](auto zero) { LaunchFused<decltype(zero)>(context, turn, write); });
  return true;
}

INFINI_OPS_GPU_KERNEL(RotaryEmbeddingAndCache, RotateAndCacheByGroup, Level::kPortable);

}  // namespace
}  // namespace infini::ops::gpu
