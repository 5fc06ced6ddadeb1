// A thread owns whole tokens.

#include "primitives/cache/read_cache.h"

#include "cpu/base/element_runs.h"
#include "cpu/base/kernel.h"
#include "cpu/base/parallel.h"
#include "cpu/base/simd/float8.h"
#include "primitives/cache/write_cache.h"

namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL {
namespace {

template <typename T, typename Stored>
void ReadTokens(const ReadCache::Args& args) {
  const RankedView<const Stored, 3> cache(args.cache);
  const RankedView<T, 2> out(args.out);
  const IndexView<1> slots(args.slots);
  const int64_t page_size = Dim(args.cache, 1), width = Dim(args.out, 1);
  const int64_t stride = cache.strides[2], out_stride = out.strides[1];
  ParallelForBalanced(Dim(args.out, 0), GrainFor(width), [&](int64_t begin, int64_t end) {
    for (int64_t token = begin; token < end; ++token) {
      const int64_t slot = slots(token);
      T* const target = out.At(token);
      if (slot == WriteCache::kPaddingSlot) {
        for (int64_t i = 0; i < width; ++i) target[i * out_stride] = T{};
        continue;
      }
      const Stored* const source = cache.At(slot / page_size, slot % page_size);
      if constexpr (std::is_same_v<T, Stored>) {
        CopyElements(target, out_stride, source, stride, width, sizeof(T));
      } else {
        ForEachVector(width, [=, scale = *args.scale](int64_t i, int count) {
          const Vector values = LoadFloat8(source + i * stride, stride, count);
          StoreStrided(target + i * out_stride, out_stride, values * scale, count);
        });
      }
    }
  });
}

bool ReadCacheByToken(const Context& /*context*/, const ReadCache::Args& args) {
  const IndexView<1> slots(args.slots);
  for (int64_t token = 0; token < Dim(args.slots, 0); ++token) {
    const int64_t slot = slots(token);
    if (slot != WriteCache::kPaddingSlot) RequireIndex("slots", slot, args.num_slots());
  }
  args.DispatchTypes(
      [&](auto zero, auto stored) { ReadTokens<decltype(zero), decltype(stored)>(args); });
  return true;
}

INFINI_OPS_CPU_KERNEL(ReadCache, ReadCacheByToken, Features(kFloats, kFloat8s, kIndexTypes));

}  // namespace
}  // namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL
