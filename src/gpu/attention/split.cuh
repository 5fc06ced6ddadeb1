#pragma once

// Attention over a part of a query's keys: the result, how results merge, and where they wait when
// the parts belong to different blocks.

#include <cmath>
#include <cstdint>

#include "core/float_formats.h"
#include "gpu/attention/softmax_state.cuh"
#include "gpu/base/launch.h"
#include "primitives/attention/attention.h"

namespace infini::ops::gpu {

// Four adjacent elements of an output row.
struct alignas(16) Quad {
  static constexpr int kSize = 4;
  float values[kSize];
};

// One quad of `exp(scores - max) @ v`, not yet divided by the sum.
struct PartialAttention {
  __device__ static PartialAttention Empty() { return {SoftmaxState::Empty(), {}}; }

  template <int kCount>
  __device__ static PartialAttention Merge(const PartialAttention (&parts)[kCount]) {
    PartialAttention all = Empty();
#pragma unroll
    for (const PartialAttention& part : parts) {
      all.softmax.max = fmaxf(all.softmax.max, part.softmax.max);
    }
#pragma unroll
    for (const PartialAttention& part : parts) {
      const float factor = all.softmax.Add(part.softmax);
#pragma unroll
      for (int i = 0; i < Quad::kSize; ++i) all.quad.values[i] += factor * part.quad.values[i];
    }
    return all;
  }

  // Finishes elements `dim` to `dim + 3` of a row of `out`, and with the first of them its `lse`.
  __device__ void Store(const Attention::Args& args, int64_t sequence, int64_t token, int head,
                        int kv_head, int dim) const {
    const FinishedRow row(softmax, args.sinks.At(head), args.v_scale.At(0, kv_head, 1.0F));
    if (dim == 0 && args.lse.data != nullptr) {
      *args.lse.Row<float>(sequence, token, head) = row.LogSumExp();
    }
    const auto store_as = [&](auto zero) {
      using T = decltype(zero);
      T* out = args.out.Row<T>(sequence, token, head) + dim * args.out.dim_stride;
#pragma unroll
      for (int i = 0; i < Quad::kSize; ++i, out += args.out.dim_stride) {
        const T value = FromFloat<T>(row.Output(quad.values[i]));
        if (dim + i < args.value_dim) *out = value;
      }
    };
    if (args.dtype == DataType::kBFloat16) return store_as(BFloat16{});
    if (args.dtype == DataType::kFloat16) return store_as(Half{});
    if (args.dtype == DataType::kFloat32) store_as(0.0F);
  }

  SoftmaxState softmax;
  Quad quad;
};

// A sequence whose keys were dealt to several blocks, which left their results in adjacent parts.
// It is 16 bytes, so that it takes one load.
struct alignas(16) SplitSequence {
  SplitSequence() = default;
  __device__ SplitSequence(const attention::Sequence& sequence, int first, int parts)
      : index(static_cast<int>(sequence.index)),
        first_query(static_cast<int>(sequence.first_query)),
        num_queries(sequence.num_queries),
        first_part(static_cast<uint16_t>(first)),
        num_parts(static_cast<uint16_t>(parts)) {}

  int index;
  int first_query;
  int num_queries;
  uint16_t first_part;
  uint16_t num_parts;  // With fewer than two there is nothing to merge.
};

// Scratch memory for split sequences. A part holds a row for every query and head. Work is
// split only to fill the device, so there are a few thousand parts at most, and few rows to each.
class SplitResults {
 public:
  SplitResults() = default;

  // `row_size` is at least the value head size.
  SplitResults(const Attention::Args& args, int row_size, int num_sequences, int max_parts)
      : num_sequences_(num_sequences),
        max_parts_(max_parts),
        num_heads_(args.num_heads),
        rows_per_part_(args.max_queries * args.num_heads),
        quads_per_row_(CeilDiv(row_size, Quad::kSize)) {}

  size_t size_bytes() const {
    return num_sequences_ * sizeof(SplitSequence) +
           num_rows() * (quads_per_row_ * sizeof(Quad) + sizeof(SoftmaxState));
  }

  void PlaceAt(void* memory) {
    quads_ = static_cast<Quad*>(memory);
    sequences_ = reinterpret_cast<SplitSequence*>(quads_ + num_rows() * quads_per_row_);
    states_ = reinterpret_cast<SoftmaxState*>(sequences_ + num_sequences_);
  }

  int num_sequences() const { return num_sequences_; }
  INFINI_OPS_HOST_DEVICE int max_parts() const { return max_parts_; }

  // The kernel that splits must write every one of these.
  __device__ SplitSequence& sequence(int64_t number) const { return sequences_[number]; }

  __device__ int RowOf(int part, int query, int head) const {
    return part * rows_per_part_ + (query * num_heads_ + head);
  }
  __device__ SoftmaxState& softmax(int row) const { return states_[row]; }
  __device__ Quad* quads(int row) const { return quads_ + row * quads_per_row_; }

 private:
  size_t num_rows() const { return static_cast<size_t>(max_parts_) * rows_per_part_; }

  Quad* quads_ = nullptr;
  SplitSequence* sequences_ = nullptr;
  SoftmaxState* states_ = nullptr;
  int num_sequences_ = 0;
  int max_parts_ = 0;
  int num_heads_ = 0;
  int rows_per_part_ = 0;
  int quads_per_row_ = 0;
};

// Merges the parts of every split sequence, always in the same order, into `out` and `lse`. A
// lone sequence has every part, unless the kernel says that it lists that one like any other.
void MergeSplits(const Context& context, const Attention::Args& args, const SplitResults& splits,
                 bool lists_lone_sequence = false);

}  // namespace infini::ops::gpu
