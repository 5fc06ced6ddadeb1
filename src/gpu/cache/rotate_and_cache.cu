// The grid's first threads turn query or key heads, and cache what they turn of a key. The rest
// each cache one vector of a few value heads, and of those key heads if it lies past what turns.

#include "gpu/cache/rotate_heads.cuh"
#include "gpu/cache/write_cache.cuh"

namespace infini::ops::gpu {
namespace {

template <typename T, Variation kVariation>
struct Problem {
  using Turning = Rotation<T, kVectorSize<T>, kVariation>;
  using Share = typename Turning::Share;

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

  Turning rotation;
  CachePlaces places;
  CacheSide<T, kVectorSize<T>> key, value;
  Divisor turning_items, value_items;  // Of one token.
  Divisor vectors;
  std::int64_t kv_heads, value_splits;
  std::int64_t turning_width;
  std::int64_t slots;
  std::int64_t all_turning_items, turning_threads, threads;
};

template <typename T, Variation kVariation, bool kQuantizes>
__global__ void __launch_bounds__(kItemThreads)
    RotateAndCacheKernel(const Problem<T, kVariation> problem) {
  ForEachPlannedItem(problem.threads, [&](std::int64_t thread) {
    const bool turns = thread < problem.turning_threads;
    std::int64_t token = turns ? problem.rotation.ItemOf(thread, problem.all_turning_items)
                               : thread - problem.turning_threads;
    const std::int64_t in_token =
        (turns ? problem.turning_items : problem.value_items).Split(token);
    const bool has_slot = token < problem.slots;
    if (has_slot) Prefetch(problem.places.IndexAddress(token));
    typename Problem<T, kVariation>::Share share{};
    if (turns) {
      share = problem.rotation.Plan(0, token, in_token, thread >= problem.all_turning_items);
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

template <typename T, Variation kVariation>
void LaunchFused(const Context& context, const RotateHeads::Args& turn,
                 const WriteCache::Args& write) {
  const Rotation<T, kVectorSize<T>, kVariation> rotation(context, turn);
  const std::int64_t vectors = Dim(write.value.source, 3) / kVectorSize<T>;
  const std::int64_t kv_heads = Dim(turn.key, 2);
  const std::int64_t value_splits =
      CeilDiv<std::int64_t>(kv_heads, HeadsPerThread(turn, 2 * kVectorSize<T>));
  const std::int64_t tokens = Dim(turn.query, 1), turning_items = rotation.items_per_token();
  const std::int64_t turning_threads = rotation.Padded(tokens * turning_items);
  const Problem<T, kVariation> problem{rotation,
                                       {context, write},
                                       {write.key, write.format},
                                       {write.value, write.format},
                                       Divisor(turning_items),
                                       Divisor(value_splits * vectors),
                                       Divisor(vectors),
                                       kv_heads,
                                       value_splits,
                                       Dim(WalkedQuery(turn), 3),
                                       Dim(write.indices, 0),
                                       tokens * turning_items,
                                       turning_threads,
                                       turning_threads + tokens * value_splits * vectors};
  Launch(context,
         write.quantizes() ? RotateAndCacheKernel<T, kVariation, true>
                           : RotateAndCacheKernel<T, kVariation, false>,
         ShapeForItems(problem.threads), problem);
}

bool RotateAndCacheByGroup(const Context& context, const RotaryEmbeddingAndCache::Args& args) {
  const RotateHeads::Args turn = RotationOf(args);
  const WriteCache::Args write = CacheWriteOf(args);
  if (!HasVectors(turn) || !HasVectors(write) || (turn.norms && !FusesNorms(turn))) return false;
  DispatchFloat(args.query.dtype(), [&](auto zero) {
    using T = decltype(zero);
    DispatchVariation(turn, [&](auto variation) {
      LaunchFused<T, decltype(variation)::value>(context, turn, write);
    });
  });
  return true;
}

INFINI_OPS_GPU_KERNEL(RotaryEmbeddingAndCache, RotateAndCacheByGroup, Level::kPortable,
                      Features(kSlotWrites, RotateHeads::Feature::kInterleaved,
                               RotateHeads::Feature::kNorms, RotateHeads::Feature::kAxes));

}  // namespace
}  // namespace infini::ops::gpu
