#include "core/define.h"
#include "infini/ops/concat_and_cache_mla.h"
#include "infini/ops/gather_mla_cache.h"
#include "ops/cache/cache_checks.h"
#include "primitives/cache/read_cache.h"
#include "primitives/cache/write_cache.h"

namespace infini::ops {
namespace {

// The latent part of a token is written as its key, and the rotated part as its value.
WriteCache::Args Describe(const ConcatAndCacheMla::Args& args) {
  const Tensor& kv_c = args.kv_c;
  const Tensor cache =
      LatentCacheOf(args.kv_cache, args.kv_cache_dtype, args.scale, {"kv_c", kv_c});
  RequireRank("kv_c", kv_c, 2);
  const Tensor k_pe = args.k_pe ? *args.k_pe : Narrow(kv_c, 1, 0, 0);
  RequireRank("k_pe", k_pe, 2);
  RequireSameDataType("k_pe", k_pe, "kv_c", kv_c);
  RequireShape("k_pe", k_pe, {kv_c.size(0), k_pe.size(1)}, "kv_c", kv_c);
  Require(cache.size(2) == kv_c.size(1) + k_pe.size(1), "kv_cache must have rows of ", kv_c.size(1),
          " + ", k_pe.size(1), " elements to match kv_c and k_pe, got ", cache.shape());
  RequireSlotMapping(args.slot_mapping, {"kv_c", kv_c});

  const auto side = [&](const Tensor& tokens, std::int64_t first_column) {
    const Tensor rows = Narrow(tokens, 0, 0, Dim(args.slot_mapping, 0));
    const Tensor columns = Narrow(cache, 2, first_column, Dim(tokens, 1));
    WriteCache::Side lowered{Unsqueeze(Unsqueeze(rows, 1), 1), Unsqueeze(Unsqueeze(columns, 2), 2),
                             std::nullopt};
    if (cache.dtype() != kv_c.dtype()) lowered.scale = ScalePerHead(*args.scale, 1);
    return lowered;
  };
  return {WriteCache::Addressing::kSlots, "slot_mapping", args.slot_mapping, side(kv_c, 0),
          side(k_pe, Dim(kv_c, 1)),       cache.dtype()};
}

ReadCache::Args Describe(const GatherMlaCache::Args& args) {
  const Tensor cache =
      LatentCacheOf(args.kv_cache, args.kv_cache_dtype, args.scale, {"out", args.out});
  RequireIndices("slots", args.slots);
  RequireRank("slots", args.slots, 1);
  RequireShape("out", args.out, {args.slots.size(0), cache.size(2)});
  const bool is_fp8 = cache.dtype() != args.out.dtype();
  return {cache, args.slots, is_fp8 ? DataAs<const float>(*args.scale) : nullptr, args.out};
}

}  // namespace

void ConcatAndCacheMla::Check(const Args& args) { Describe(args); }

void ConcatAndCacheMla::Lower(const Context& context, const Args& args) {
  Run<WriteCache>(context, Describe(args));
}

INFINI_OPS_DEFINE(ConcatAndCacheMla, WriteCache);

void GatherMlaCache::Check(const Args& args) { Describe(args); }

void GatherMlaCache::Lower(const Context& context, const Args& args) {
  Run<ReadCache>(context, Describe(args));
}

INFINI_OPS_DEFINE(GatherMlaCache, ReadCache);

}  // namespace infini::ops
