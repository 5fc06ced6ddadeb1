#pragma once

// Attention over a part of a query's keys: the result, how results merge, and where they wait when
// the parts belong to different blocks.

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "core/float_formats.h"
#include "gpu/index_guard.h"
#include "gpu/launch.h"
#include "ops/attention.h"

namespace infini::ops::gpu {

__device__ __forceinline__ void Report(const IndexGuard& guard, const attention::BadIndex& bad) {
  if (bad) guard.Report(bad.name, bad.value, bad.limit);
}

// Four adjacent elements of an output row.
struct alignas(16) Quad {
  static constexpr int kSize = 4;
  float values[kSize];
};

// The largest score, and the sum of `exp(score - max)`.
struct alignas(8) SoftmaxWeight {
  // Outweighs every other part of a row and makes its sum negative, so that the row becomes zeros.
  __device__ static SoftmaxWeight OfBadRow() { return {FLT_MAX, -1.0F}; }

  float max;
  float sum;
};

// What to subtract from scores: their maximum, which is -inf until a key has been seen.
__device__ __forceinline__ float FiniteMax(float max) { return max == -INFINITY ? 0.0F : max; }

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
      const float factor = __expf(part.weight.max - FiniteMax(all.weight.max));
      all.weight.sum += factor * part.weight.sum;
#pragma unroll
      for (int i = 0; i < Quad::kSize; ++i) all.quad.values[i] += factor * part.quad.values[i];
    }
    return all;
  }

  // Finishes elements `dim` to `dim + 3` of a row of `out`, and with the first of them its `lse`.
  __device__ void Store(const Attention::Args& args, int64_t sequence, int64_t token, int head,
                        int kv_head, int dim) const {
    const bool is_empty = weight.sum <= 0.0F;  // Not NaN, which must reach the output.
    const float factor = __fdividef(args.v_scale.At(0, kv_head, 1.0F), weight.sum);
    int64_t offset = args.out.Offset(sequence, token, head) + dim * args.out.dim_stride;
#pragma unroll
    for (int i = 0; i < Quad::kSize; ++i, offset += args.out.dim_stride) {
      const float value = is_empty ? 0.0F : quad.values[i] * factor;
      if (dim + i >= args.value_dim) continue;
      if (args.dtype == DataType::kFloat32) {
        static_cast<float*>(args.out.data)[offset] = value;
      } else {
        static_cast<uint16_t*>(args.out.data)[offset] = args.dtype == DataType::kFloat16
                                                            ? FromFloat<Half>(value).bits
                                                            : FromFloat<BFloat16>(value).bits;
      }
    }
    if (dim == 0 && args.lse.data != nullptr) {
      *args.lse.Row<float>(sequence, token, head) =
          is_empty ? INFINITY : weight.max + __logf(weight.sum);
    }
  }

  SoftmaxWeight weight;
  Quad quad;
};

// A sequence whose keys were dealt to several blocks, which left their results in adjacent slots.
struct alignas(16) SplitSequence {
  int64_t index;
  int64_t first_query;
  int num_queries;
  int first_slot;
  int num_parts;  // With fewer than two there is nothing to merge.
};

// Scratch memory for split sequences. A slot holds one part's result for every query and head.
class SplitResults {
 public:
  SplitResults() = default;

  SplitResults(const Attention::Args& args, int num_sequences, int num_slots)
      : num_sequences_(num_sequences),
        num_slots_(num_slots),
        num_rows_(args.max_queries * args.num_heads),
        quads_per_row_((args.value_dim + Quad::kSize - 1) / Quad::kSize) {}

  size_t size_bytes() const {
    return num_sequences_ * sizeof(SplitSequence) +
           total_rows() * (quads_per_row_ * sizeof(Quad) + sizeof(SoftmaxWeight));
  }

  void PlaceAt(void* memory) {
    sequences_ = static_cast<SplitSequence*>(memory);
    quads_ = reinterpret_cast<Quad*>(sequences_ + num_sequences_);
    weights_ = reinterpret_cast<SoftmaxWeight*>(quads_ + total_rows() * quads_per_row_);
  }

  INFINI_OPS_HOST_DEVICE int num_sequences() const { return num_sequences_; }
  INFINI_OPS_HOST_DEVICE int num_rows() const { return num_rows_; }
  INFINI_OPS_HOST_DEVICE int quads_per_row() const { return quads_per_row_; }

  // The kernel that splits must write every one of these.
  __device__ SplitSequence& sequence(int64_t number) const { return sequences_[number]; }

  // A slot's `row` is `query * num_heads + head`.
  __device__ void Write(int slot, int row, int quad, const PartialAttention& part) const {
    const int64_t index = int64_t{slot} * num_rows_ + row;
    quads_[index * quads_per_row_ + quad] = part.quad;
    if (quad == 0) weights_[index] = part.weight;
  }

  __device__ PartialAttention Read(int slot, int row, int quad) const {
    const int64_t index = int64_t{slot} * num_rows_ + row;
    return {weights_[index], quads_[index * quads_per_row_ + quad]};
  }

 private:
  size_t total_rows() const { return static_cast<size_t>(num_slots_) * num_rows_; }

  SplitSequence* sequences_ = nullptr;
  Quad* quads_ = nullptr;
  SoftmaxWeight* weights_ = nullptr;
  int num_sequences_ = 0;
  int num_slots_ = 0;
  int num_rows_ = 0;
  int quads_per_row_ = 0;
};

// Merges the parts of every split sequence, always in the same order, into `out` and `lse`.
void MergeSplits(const Context& context, const Attention::Args& args, const SplitResults& splits);

}  // namespace infini::ops::gpu
