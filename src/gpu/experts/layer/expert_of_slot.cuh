#pragma once

#include <cstdint>

#include "gpu/base/index_guard.h"
#include "gpu/base/items.cuh"
#include "primitives/experts/expert_layer.h"

namespace infini::ops::gpu {

// Reads and checks a slot's expert. A slot without one gets `none()`, which sorts last.
struct ExpertOfSlot {
  ExpertOfSlot(const Context& context, const experts::Choices& choices)
      : choices(choices),
        top_k(choices.top_k),
        id_guard(context, "topk_ids"),
        map_guard(context, "expert_map") {
    const experts::Table& ids = choices.ids;
    if (!choices.expert_map && ids.dtype != DataType::kInt64 && ids.column_stride == 1 &&
        ids.row_stride == choices.top_k) {
      plain_ids = static_cast<const int*>(ids.data);
    }
  }

  __device__ int none() const { return choices.num_experts; }
  __device__ int TokenOf(int slot) const { return static_cast<int>(top_k.Quotient(slot)); }

  __device__ int operator()(int slot) const {
    const int id = plain_ids == nullptr ? -1 : plain_ids[slot];
    if (id >= 0 && id < choices.num_experts) return id;
    const int token = TokenOf(slot);
    const int expert = choices.ExpertAt(
        token, slot - token * choices.top_k,
        [&](std::int64_t id, std::int64_t limit) { id_guard.Report(id, limit); },
        [&](std::int64_t id, std::int64_t limit) { map_guard.Report(id, limit); });
    return expert < 0 ? none() : expert;
  }

  experts::Choices choices;
  Divisor top_k;
  IndexGuard id_guard;
  IndexGuard map_guard;
  const int* plain_ids = nullptr;  // If they are dense and unmapped, which saves 60 instructions.
};

}  // namespace infini::ops::gpu
