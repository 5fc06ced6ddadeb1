#include "primitives/attention/valid_indices.h"

#include "core/check.h"

namespace infini::ops::attention {
namespace {

void Throw(const BadIndex& bad) {
  if (bad) RequireIndex(bad.name, bad.value, bad.limit);
}

void RequireValidPages(const Attention::Args& args, const Sequence& sequence, KeyRange keys) {
  for (int64_t key = keys.begin; key < keys.end;) {
    const KeyPlace place = args.Locate(sequence, static_cast<int>(key));
    Throw(place.bad);
    key += args.kv_tokens - place.token;
  }
}

}  // namespace

void RequireValidIndices(const Attention::Args& args) {
  for (int64_t index = 0; index < args.batch; ++index) {
    const Sequence sequence = args.Resolve(index);
    Throw(sequence.bad);
    if (!args.block_table) continue;
    RequireValidPages(args, sequence, args.VisibleKeys(sequence));
    RequireValidPages(args, sequence, {sequence.num_keys - args.appended_keys, sequence.num_keys});
  }
}

}  // namespace infini::ops::attention
