// The grid's first threads turn query or key heads, and cache what they turn of a key. The rest
// each cache one vector of a few value heads, and of those key heads if it lies past what turns.

#include "gpu/cache/rotate_heads.cuh"
#include "gpu/cache/write_cache.cuh"

namespace infini::ops::gpu {
namespace {

template <typename T>
struct Problem {
  using Share = typename Rotation<T, kVectorSize<T>>::Share;

  __device__ __forceinline__ std::int64_t SlotOf(std::int64_t token) const {
    return token < slots ? places.Index(token) : WriteCache::kPaddingSlot;
  }

  template <bool kQuantizes>
  __device__ __forceinline__ void TurnAndCache(const Share& share) const {
    const std::int64_t slot = share.is_key ? SlotOf(share.step) : WriteCache::kPaddingSlot;
    rotation.Turn(share, [&](std::int64_t head, const auto& group) {
      const CachePlace place = places.Locate(slot, share.step, 0);
      if (place.page < 0) return;
      key.template Store<kQuantizes>(place, head, share.columns[0], group[0]);
      key.template Store<kQuantizes>(place, head, share.columns[1], group[1]);
    });
  }

  template <bool kQuantizes>
  __device__ __forceinline__ void Cache(std::int64_t token, std::int64_t head,
                                        std::int64_t column) const {
    using Vec = Vector<T, kVectorSize<T>>;
    const std::int64_t slot = SlotOf(token);
#pragma unroll 1
    for (; head < kv_heads; head += value_splits) {
      const Vec values = Vec::Load(value.Source(token, 0, head, column));
      const CachePlace place = places.Locate(slot, token, 0);
      if (place.page < 0) return;
      value.template Store<kQuantizes>(place, head, column, values);
      if (column < turning_width) continue;
      key.template Store<kQuantizes>(place, head, column,
                                     Vec::Load(key.Source(token, 0, head, column)));
    }
  }

  Rotation<T, kVectorSize<T>> rotation;
  CachePlaces places;
  CacheSide<T, kVectorSize<T>> key, value;
  Divisor turning_items, value_items;  // Of one token.
  Divisor vectors;
  std::int64_t kv_heads, value_splits;
  std::int64_t turning_width;
  std::int64_t slots;
  std::int64_t all_turning_items, items;
};

template <typename T, bool kQuantizes>
__global__ void __launch_bounds__(kItemThreads) RotateAndCacheKernel(const Problem<T> problem) {
  ForEachPlannedItem(problem.items, [&](std::int64_t token) {
    const bool turns = token < problem.all_turning_items;
    if (!turns) token -= problem.all_turning_items;
    const std::int64_t in_token =
        (turns ? problem.turning_items : problem.value_items).Split(token);
    const bool has_slot = token < problem.slots;
    if (has_slot) Prefetch(problem.places.IndexAddress(token));
    typename Problem<T>::Share share{};
    if (turns) {
      share = problem.rotation.Plan(0, token, in_token);
    } else if (has_slot) {
      share.head = in_token;
      share.columns[0] = problem.vectors.Split(share.head) * kVectorSize<T>;
#pragma unroll 1
      for (std::int64_t head = share.head; head < problem.kv_heads; head += problem.value_splits) {
        Prefetch(problem.value.Source(token, 0, head, share.columns[0]));
      }
    }
    return [=, &problem] {
      if (turns) {
        problem.template TurnAndCache<kQuantizes>(share);
      } else if (has_slot) {
        problem.template Cache<kQuantizes>(token, share.head, share.columns[0]);
      }
    };
  });
}

template <typename T>
void LaunchFused(const Context& context, const RotateHeads::Args& turn,
                 const WriteCache::Args& write) {
  const Rotation<T, kVectorSize<T>> rotation(context, turn);
  const std::int64_t vectors = Dim(write.value.source, 3) / kVectorSize<T>;
  const std::int64_t kv_heads = Dim(turn.key, 2);
  const std::int64_t value_splits =
      HeadSplitsFor(kv_heads, turn.query.numel() / (2 * kVectorSize<T>));
  const std::int64_t tokens = Dim(turn.query, 1), turning_items = rotation.items_per_token();
  const Problem<T> problem{rotation,
                           {context, write},
                           {write.key, write.format},
                           {write.value, write.format},
                           Divisor(turning_items),
                           Divisor(value_splits * vectors),
                           Divisor(vectors),
                           kv_heads,
                           value_splits,
                           Dim(turn.key, 3),
                           Dim(write.indices, 0),
                           tokens * turning_items,
                           tokens * (turning_items + value_splits * vectors)};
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

INFINI_OPS_GPU_KERNEL(RotaryEmbeddingAndCache, RotateAndCacheByGroup, Level::kPortable,
                      Features(kSlotWrites, RotateHeads::Feature::kInterleaved));

}  // namespace
}  // namespace infini::ops::gpu
