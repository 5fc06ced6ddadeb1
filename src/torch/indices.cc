#include "torch/indices.h"

#include <cstddef>

#include "core/bad_index.h"
#include "core/check.h"
#include "core/platform.h"
#include "torch/tensors.h"

namespace infini::ops::torch_backend {

at::Tensor InRange(const Context& context, const char* name, const at::Tensor& indices,
                   std::int64_t limit, bool pads) {
  at::Tensor in_range = indices.ge(0).logical_and_(indices.lt(limit));
  const at::Tensor is_fine = pads ? in_range.logical_or(indices.eq(-1)) : in_range;
  const auto first_bad = [&] {
    return indices.index_select(0, is_fine.to(c10::kInt).argmin(0, true));
  };
  if (context.device.type() == Device::Type::kCpu) {
    if (!is_fine.all().item<bool>()) RequireIndex(name, first_bad().item<std::int64_t>(), limit);
    return in_range;
  }

  constexpr std::size_t kWord = sizeof(std::int64_t);
  static_assert(sizeof(BadIndexRecord) == 5 * kWord);
  void* const record = PlatformOf(context.device).BadIndexRecordOf(context.device.index());
  const auto field = [&](std::size_t offset) {
    return Borrow(
        Tensor(static_cast<char*>(record) + offset, {1}, DataType::kInt64, context.device));
  };
  const at::Tensor is_set = field(offsetof(BadIndexRecord, is_set));
  const at::Tensor is_first = is_set.eq(0).logical_and_(is_fine.all().logical_not_());
  const at::Tensor index = field(offsetof(BadIndexRecord, index));
  index.copy_(first_bad().where(is_first, index));
  field(offsetof(BadIndexRecord, limit)).masked_fill_(is_first, limit);
  field(offsetof(BadIndexRecord, argument))
      .masked_fill_(is_first, reinterpret_cast<std::intptr_t>(name));
  field(offsetof(BadIndexRecord, op))
      .masked_fill_(is_first, reinterpret_cast<std::intptr_t>(context.op));
  is_set.masked_fill_(is_first, 1);
  return in_range;
}

}  // namespace infini::ops::torch_backend
