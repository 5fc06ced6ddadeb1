#pragma once

// Attention over a part of a query's keys: the result, how results merge, and where they wait when
// the parts belong to different blocks.

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "core/float_formats.h"
#include "gpu/base/fast_math.cuh"
#include "gpu/base/launch.h"
#include "primitives/attention/attention.h"

namespace infini::ops::gpu {

// Four adjacent elements of an output row.
struct alignas(16) Quad {
  static constexpr int kSize = 4;
  float values[kSize];
};

// The largest score, and the sum of `exp(score - max)`.
struct alignas(8) SoftmaxWeight {
  // Outweighs every other part of a row and makes its sum negative, so that the row becomes zeros.
  __device__ static SoftmaxWeight OfBadRow() { return {FLT_MAX, -1.0F}; }

  // False for NaN, which must reach the output.
  __device__ bool IsEmpty() const { return sum <= 0.0F; }

  __device__ void StoreLse(const Attention::Args& args, int64_t sequence, int64_t token,
                           int head) const {
    if (args.lse.data == nullptr) return;
    *args.lse.Row<float>(sequence, token, head) = IsEmpty() ? INFINITY : max + __logf(sum);
  }

  float max;
  float sum;
};

// `exp(score - max)`, where `max` is -inf until a key has been seen. The difference comes first:
// a score near the largest float, from a mask, would overflow in units of log2.
__device__ __forceinline__ float Relative(float score, float max) {
  return FastExp2((score - (max == -INFINITY ? 0.0F : max)) * kLog2E);
}

// One quad of `exp(scores - max) @ v`, not yet divided by the sum.
struct PartialAttention {
  __device__ static PartialAttention Empty() { return {{-INFINITY, 0.0F}, {}}; }

  template <int kCount>
  __device__ static PartialAttention Merge(const PartialAttention (&parts)[kCount]) {
    PartialAttention all = Empty();
#pragma unroll
    for (const PartialAttention& part : parts) {
      all.weight.max = fmaxf(all.weight.max, part.weight.max);
    }
#pragma unroll
    for (const PartialAttention& part : parts) {
      const float factor = Relative(part.weight.max, all.weight.max);
      all.weight.sum += factor * part.weight.sum;
#pragma unroll
      for (int i = 0; i < Quad::kSize; ++i) all.quad.values[i] += factor * part.quad.values[i];
    }
    return all;
  }

  // Finishes elements `dim` to `dim + 3` of a row of `out`, and with the first of them its `lse`.
  __device__ void Store(const Attention::Args& args, int64_t sequence, int64_t token, int head,
                        int kv_head, int dim) const {
    if (dim == 0) weight.StoreLse(args, sequence, token, head);
    const float factor = __fdividef(args.v_scale.At(0, kv_head, 1.0F), weight.sum);
    const auto store_as = [&](auto zero) {
      using T = decltype(zero);
      T* out = args.out.Row<T>(sequence, token, head) + dim * args.out.dim_stride;
#pragma unroll
      for (int i = 0; i < Quad::kSize; ++i, out += args.out.dim_stride) {
        const T value = FromFloat<T>(weight.IsEmpty() ? 0.0F : quad.values[i] * factor);
        if (dim + i < args.value_dim) *out = value;
      }
    };
    if (args.dtype == DataType::kBFloat16) return store_as(BFloat16{});
    args.dtype == DataType::kFloat16 ? store_as(Half{}) : store_as(0.0F);
  }

  SoftmaxWeight weight;
  Quad quad;
};

// A sequence whose keys were dealt to several blocks, which left their results in adjacent slots.
// It is 16 bytes, so that it takes one load.
struct alignas(16) SplitSequence {
  SplitSequence() = default;
  __device__ SplitSequence(const attention::Sequence& sequence, int slot, int parts)
      : index(static_cast<int>(sequence.index)),
        first_query(static_cast<int>(sequence.first_query)),
        num_queries(sequence.num_queries),
        first_slot(static_cast<uint16_t>(slot)),
        num_parts(static_cast<uint16_t>(parts)) {}

  int index;
  int first_query;
  int num_queries;
  uint16_t first_slot;
  uint16_t num_parts;  // With fewer than two there is nothing to merge.
};

// Scratch memory for split sequences. A slot holds one part's row for every query and head. Work is
// split only to fill the device, so there are a few thousand slots at most, and few rows to each.
class SplitResults {
 public:
  SplitResults() = default;

  // `row_size` is at least the value head size.
  SplitResults(const Attention::Args& args, int row_size, int num_sequences, int num_slots)
      : num_sequences_(num_sequences),
        num_slots_(num_slots),
        num_heads_(args.num_heads),
        rows_per_slot_(args.max_queries * args.num_heads),
        quads_per_row_(CeilDiv(row_size, Quad::kSize)) {}

  size_t size_bytes() const {
    return num_sequences_ * sizeof(SplitSequence) +
           num_rows() * (quads_per_row_ * sizeof(Quad) + sizeof(SoftmaxWeight));
  }

  void PlaceAt(void* memory) {
    quads_ = static_cast<Quad*>(memory);
    sequences_ = reinterpret_cast<SplitSequence*>(quads_ + num_rows() * quads_per_row_);
    weights_ = reinterpret_cast<SoftmaxWeight*>(sequences_ + num_sequences_);
  }

  int num_sequences() const { return num_sequences_; }
  INFINI_OPS_HOST_DEVICE int num_slots() const { return num_slots_; }

  // The kernel that splits must write every one of these, and give a lone sequence every slot.
  __device__ SplitSequence& sequence(int64_t number) const { return sequences_[number]; }

  __device__ int RowOf(int slot, int query, int head) const {
    return slot * rows_per_slot_ + (query * num_heads_ + head);
  }
  __device__ SoftmaxWeight& weight(int row) const { return weights_[row]; }
  __device__ Quad* quads(int row) const { return quads_ + row * quads_per_row_; }

 private:
  size_t num_rows() const { return static_cast<size_t>(num_slots_) * rows_per_slot_; }

  Quad* quads_ = nullptr;
  SplitSequence* sequences_ = nullptr;
  SoftmaxWeight* weights_ = nullptr;
  int num_sequences_ = 0;
  int num_slots_ = 0;
  int num_heads_ = 0;
  int rows_per_slot_ = 0;
  int quads_per_row_ = 0;
};

// Merges the parts of every split sequence, always in the same order, into `out` and `lse`.
void MergeSplits(const Context& context, const Attention::Args& args, const SplitResults& splits);

}  // namespace infini::ops::gpu
