#include "primitives/experts/expert_layer.h"

#include <algorithm>

#include "primitives/product/packed_weights.h"

namespace infini::ops {
namespace {

void RequireTagIfPacked(std::string_view name, const ProductFactor& weights, int expert) {
  if (weights.format) RequireOwnTag(name, weights.format, weights.At<char>(expert, 0, 0), expert);
}

}  // namespace

int64_t ExpertLayer::Args::MaxSlotBytes() const {
  constexpr int64_t kIndexBytes = 64;
  return 3 * (down.n + down.k) * static_cast<int64_t>(kDataTypeToSize.at(dtype())) + kIndexBytes;
}

int64_t ExpertLayer::Args::ChunkTokens() const {
  const int64_t most_slots = std::min(kMaxChunkSlots, kMaxChunkBytes / MaxSlotBytes());
  const int64_t most_tokens = std::max<int64_t>(1, most_slots / choices.top_k);
  return CeilDiv(num_tokens, CeilDiv(num_tokens, most_tokens));
}

ExpertLayer::Args ExpertLayer::Args::Chunk(int64_t first, int64_t count) const {
  Args chunk = *this;
  chunk.num_tokens = std::min(count, num_tokens - first);
  for (MatrixView* rows : {&chunk.input, &chunk.out}) {
    rows->data = Advanced(rows->data, first * rows->row_stride, dtype());
  }
  for (experts::Table* table : {&chunk.choices.ids, &chunk.choices.weights}) {
    table->data = Advanced(table->data, table->Offset(first), table->dtype);
  }
  return chunk;
}

ExpertSum::Args ExpertLayer::Args::SumOfRows(const void* results, const int* rows) const {
  return {.input = results,
          .output = out.data,
          .dtype = dtype(),
          .num_tokens = num_tokens,
          .top_k = choices.top_k,
          .width = down.n,
          .input_strides = {0, down.n, 1},
          .output_strides = {out.row_stride, out.column_stride},
          .weights = choices.weights,
          .rows = rows};
}

void RequireValidIndices(const ExpertLayer::Args& args) {
  const auto bad_id = [](int64_t id, int64_t limit) { RequireIndex("topk_ids", id, limit); };
  const auto bad_mapped = [](int64_t id, int64_t limit) { RequireIndex("expert_map", id, limit); };
  for (int64_t token = 0; token < args.num_tokens; ++token) {
    for (int place = 0; place < args.choices.top_k; ++place) {
      const int expert = args.choices.ExpertAt(token, place, bad_id, bad_mapped);
      if (expert == experts::Choices::kNoExpert) continue;
      RequireTagIfPacked("w1", args.gate_up.b, expert);
      RequireTagIfPacked("w2", args.down.b, expert);
    }
  }
}

}  // namespace infini::ops
