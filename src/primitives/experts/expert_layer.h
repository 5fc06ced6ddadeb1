#pragma once

// The primitive behind `fused_experts`: two products with groups, and the routing that forms the
// groups. A slot is one choice of one token, numbered `token * top_k + place`.

#include <cstdint>
#include <string_view>

#include "primitives/experts/experts.h"
#include "primitives/product/product.h"
#include "primitives/quantization.h"

namespace infini::ops {
namespace experts {

// Each token's experts and their weights, in the call's device memory.
struct Choices {
  static constexpr int kNoExpert = -1;

  // The slot's expert among the `num_experts` here, or `kNoExpert`. An id that is too large also
  // gives `kNoExpert`, after `bad_id(id, limit)`, or `bad_mapped_id` if it came from the map.
  template <typename BadId, typename BadMappedId>
  INFINI_OPS_HOST_DEVICE int ExpertAt(int64_t token, int place, const BadId& bad_id,
                                      const BadMappedId& bad_mapped_id) const {
    const int64_t id = ids.Id(token, place);
    if (id < 0) return kNoExpert;
    if (id >= num_ids) {
      bad_id(id, num_ids);
      return kNoExpert;
    }
    const int64_t expert = expert_map ? expert_map.Id(id) : id;
    if (expert >= num_experts) bad_mapped_id(expert, int64_t{num_experts});
    return expert >= 0 && expert < num_experts ? static_cast<int>(expert) : kNoExpert;
  }

  // The same where something else reports bad ids.
  INFINI_OPS_HOST_DEVICE int ExpertAt(int64_t token, int place) const {
    const auto ignore = [](int64_t /*id*/, int64_t /*limit*/) {};
    return ExpertAt(token, place, ignore, ignore);
  }

  Table ids;         // [num_tokens, top_k]
  Table weights;     // The same shape, fp32.
  Table expert_map;  // [num_ids], if present.
  int64_t num_ids = 0;
  int num_experts = 0;  // 1 to `kMaxExperts`, as is `top_k`.
  int top_k = 0;
};

// One of the layer's products, with a group for each expert. The back end completes it with `m`,
// the views of `a` and `out`, the groups' ends, and the scales of `a` if it `TakesFloat8Rows`.
struct Projection : Product::Args {
  bool TakesFloat8Rows() const { return a.dtype == DataType::kFloat8E4M3; }

  // How those rows are made, with the scales of a row side by side.
  Quantizer RowQuantizer() const {
    Quantizer quantizer;
    quantizer.granularity = row_granularity;
    quantizer.is_dynamic = true;
    quantizer.scale_stride = 1;
    return quantizer;
  }

  int64_t ScalesPerRow() const {
    return row_granularity == Granularity::kGroup ? CeilDiv<int64_t>(k, Quantizer::kGroupSize) : 1;
  }

  // Makes dense rows its `a`. Only fp8 has `scales`.
  void SetRows(void* rows, const float* scales = nullptr) {
    static_cast<MatrixView&>(a) = {rows, 0, k, 1};
    if (scales != nullptr) a.scales = {scales, 0, ScalesPerRow(), ScalesPerRow() > 1 ? 1 : 0};
  }

  Granularity row_granularity = Granularity::kToken;
};

}  // namespace experts

// `out[t]` is the fp32 sum, by rising place, of each slot's weight times `down(gate_up(input[t]))`.
//
// A kernel may rely on the following:
// - `num_tokens` and the width `down.n` are positive. The inner size `down.k` may be 0, and then so
//   is `gate_up.n`.
// - `out` is disjoint from everything else, or exactly `input`.
// - Each projection has float, fp8 or packed weights, whatever the other has. Both have the `dtype`
//   of `input` and `out`.
// It checks the ids, and the tags of the packed experts that a slot names.
struct ExpertLayer {
  static constexpr std::string_view kName = "expert_layer";

  // A call is cut into chunks of tokens, each with at most this many slots and, unless it is a
  // single token, this many bytes of scratch memory for them.
  static constexpr int64_t kMaxChunkSlots = int64_t{1} << 16;
  static constexpr int64_t kMaxChunkBytes = int64_t{1} << 30;

  struct Args {
    DataType dtype() const { return down.dtype; }

    // The most scratch memory that a back end may take for each slot of a chunk: three rows of each
    // size, and its indices.
    int64_t MaxSlotBytes() const;

    // The tokens of each chunk but the last. The chunks are about equal.
    int64_t ChunkTokens() const;

    // The call for up to `count` tokens from `first` on.
    Args Chunk(int64_t first, int64_t count) const;

    // The last step. `rows` has each slot's row of the dense `results`, or -1.
    ExpertSum::Args SumOfRows(const void* results, const int* rows) const;

    int64_t num_tokens = 0;
    MatrixView input;  // [num_tokens, gate_up.k]
    MatrixView out;    // [num_tokens, down.n]
    experts::Choices choices;
    experts::Projection gate_up;  // Always gated.
    experts::Projection down;
  };
};

// Those of both products, and the dtypes of the ids.
inline Features FeaturesOf(const ExpertLayer::Args& args) {
  return Features(args.dtype(), FeaturesOf(args.gate_up), FeaturesOf(args.down),
                  args.choices.ids.dtype, args.choices.expert_map.FeaturesIfPresent());
}

// All that a call can use today.
inline constexpr Features kExpertLayerFeatures(kFloats, experts::kIdTypes, kDecodedFactors,
                                               kGateActivations, Product::Feature::kRaggedGroups,
                                               Product::Feature::kInterleavedGate,
                                               Product::Feature::kPermutedColumns,
                                               Product::Feature::kFloat32Addend);

// Throws on a bad id, or on a foreign tag of a chosen expert. All must be in host memory.
void RequireValidIndices(const ExpertLayer::Args& args);

}  // namespace infini::ops
