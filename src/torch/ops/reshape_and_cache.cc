#include "infini/ops/reshape_and_cache.h"

#include <ATen/core/List.h>
#include <ATen/ops/arange.h>

#include <cstdint>
#include <string_view>

#include "core/views.h"
#include "torch/indices.h"
#include "torch/slots.h"
#include "torch/tensors.h"

namespace infini::ops::torch_backend {
namespace {

// The tokens as the cache holds them; fp8 as bytes, which torch can index on every platform.
at::Tensor AsCached(const at::Tensor& tokens, std::string_view kv_cache_dtype,
                    const Tensor& scale) {
  if (kv_cache_dtype == "auto") return tokens;
  const bool is_e5m2 = kv_cache_dtype == "fp8_e5m2";
  const double largest = is_e5m2 ? 57344 : 448;
  return tokens.to(c10::kFloat)
      .div(Borrow(scale).reshape({1}))
      .clamp_(-largest, largest)
      .to(is_e5m2 ? c10::kFloat8_e5m2 : c10::kFloat8_e4m3fn)
      .view(c10::kByte);
}

bool TorchReshapeAndCache(const Context& context, const ReshapeAndCache::Args& args) {
  if (args.slot_mapping.numel() == 0) return true;
  const std::int64_t page_size = Dim(args.value_cache, 3);
  const std::int64_t capacity = Dim(args.value_cache, 0) * page_size;
  const at::Tensor mapping = Borrow(args.slot_mapping).to(c10::kLong);
  const at::Tensor is_kept = InRange(context, "slot_mapping", mapping, capacity, /*pads=*/true);

  // Leaving tokens out would make a size depend on device data. Instead, each repeats the write of
  // the first kept token; if there is none, they all write back what their slot holds.
  const at::Tensor first_kept = is_kept.to(c10::kInt).argmax(0, true);
  const at::Tensor sources =
      at::arange(mapping.size(0), mapping.options()).where(is_kept, first_kept);
  const at::Tensor slots = mapping.index_select(0, sources).clamp_(0, capacity - 1);
  const c10::List<std::optional<at::Tensor>> places(
      {slots.div(page_size, "floor"), slots.remainder(page_size)});
  const at::Tensor keeps_any = is_kept.any();

  const auto write = [&](const Tensor& tokens, const Tensor& scale, const Tensor& cache) {
    const at::Tensor rows =
        AsCached(Borrow(tokens).index_select(0, sources), args.kv_cache_dtype, scale);
    const at::Tensor borrowed = Borrow(cache);
    const at::Tensor by_slot = borrowed.view(rows.scalar_type()).movedim(3, 1);
    const at::Tensor held = by_slot.index(places);
    by_slot.index_put_(places, rows.reshape_as(held).where(keeps_any, held));
    Store(borrowed, cache);
  };
  write(args.key, args.k_scale, args.key_cache);
  write(args.value, args.v_scale, args.value_cache);
  return true;
}

[[maybe_unused]] const bool kReshapeAndCacheAdded =
    AddKernel<ReshapeAndCache, TorchReshapeAndCache>(kHandWrittenSlot, "TorchReshapeAndCache");

}  // namespace
}  // namespace infini::ops::torch_backend
