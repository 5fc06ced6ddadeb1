#include <ATen/core/List.h>
#include <ATen/ops/arange.h>

#include <cstdint>
#include <optional>

#include "core/views.h"
#include "torch/indices.h"
#include "torch/primitives/primitives.h"
#include "torch/tensors.h"

namespace infini::ops::torch_backend {

at::Tensor Quantized(const at::Tensor& values, const at::Tensor& scale, DataType format) {
  const double largest = format == DataType::kFloat8E4M3 ? 448 : 57344;
  const at::Tensor scaled = values.to(c10::kFloat).div(scale).clamp_(-largest, largest);
  return scaled.to(ToScalarType(format)).view(c10::kByte);
}

bool TorchWriteCache(const Context& context, const WriteCache::Args& args) {
  const std::int64_t entries = Dim(args.indices, 0);
  const std::int64_t run = Dim(args.key.source, 1);
  const std::int64_t page_size = Dim(args.key.cache, 1);
  if (entries == 0) return true;
  const bool has_slots = args.addressing == WriteCache::Addressing::kSlots;
  at::Tensor slots = Borrow(args.indices).to(c10::kLong);
  at::Tensor is_kept = InRange(context, args.indices_name, slots, args.IndexLimit(), has_slots);
  if (run == 0 || args.IndexLimit() <= 0) return true;
  const at::Tensor tokens = at::arange(entries * run, slots.options());
  if (!has_slots) {
    const at::Tensor entry = tokens.div(run, "floor");
    slots = slots.index_select(0, entry).add_(entry, page_size).add_(tokens.remainder(run));
    is_kept = is_kept.index_select(0, entry);
  }

  // Leaving tokens out would make a size depend on device data. Instead, each repeats the write of
  // the first kept token; if there is none, they all write back what their slot holds.
  const at::Tensor sources = tokens.where(is_kept, is_kept.to(c10::kInt).argmax(0, true));
  slots = slots.index_select(0, sources).clamp_(0, Dim(args.key.cache, 0) * page_size - 1);
  const c10::List<std::optional<at::Tensor>> places(
      {slots.div(page_size, "floor"), slots.remainder(page_size)});
  const at::Tensor keeps_any = is_kept.any();

  for (const WriteCache::Side* side : {&args.key, &args.value}) {
    at::Tensor rows = Borrow(side->source).flatten(0, 1).index_select(0, sources);
    if (side->scale) rows = Quantized(rows, Borrow(*side->scale).unsqueeze(1), args.format);
    const at::Tensor borrowed = Borrow(side->cache);
    const at::Tensor cache = borrowed.view(rows.scalar_type());
    const at::Tensor held = cache.index(places);
    cache.index_put_(places, rows.reshape_as(held).where(keeps_any, held));
    Store(borrowed, side->cache);
  }
  return true;
}

}  // namespace infini::ops::torch_backend
