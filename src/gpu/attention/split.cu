#include "gpu/attention/split.cuh"

#include "core/strided.h"
#include "gpu/base/items.cuh"
#include "gpu/base/reduce.cuh"

namespace infini::ops::gpu {
namespace {

constexpr int kThreads = 128;
constexpr int kResidentBlocks = 4;  // On one multiprocessor.
// Readers of one quad are this many threads apart, so that neighbours read a whole line.
constexpr int kLineQuads = 8;
// Every warp width is a multiple of this.
constexpr int kGroupLanes = 32;
constexpr int kGroups = kThreads / kGroupLanes;

// Merges the results of the readers within a group of lanes. All of them get the result.
__device__ __forceinline__ PartialAttention MergeInLaneGroup(PartialAttention own) {
  const auto reduce = [](float value, auto combine) {
#pragma unroll
    for (int distance = kLineQuads; distance < kGroupLanes; distance *= 2) {
      value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
    }
    return value;
  };
  SoftmaxState all{reduce(own.softmax.max, Max()), 0.0F};
  const float factor = all.Add(own.softmax);
  own.softmax = {all.max, reduce(all.sum, Sum())};
#pragma unroll
  for (float& value : own.quad.values) value = reduce(factor * value, Sum());
  return own;
}

// `kReaders` threads share each quad of the output: one, those of a lane group, or those of a
// block. With `kInFlight` loads each, enough of them make the whole merge one trip to the L2. The
// launch bounds grant the registers without which the compiler spreads those loads over several
// trips.
template <int kReaders, int kInFlight>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    MergeSplitsKernel(Attention::Args args, SplitResults splits, Divisor quads_per_row,
                      Divisor num_heads, Divisor group_size, bool is_lone) {
  const unsigned line = threadIdx.x / kLineQuads;
  const auto reader = static_cast<int>(line % kReaders);
  const unsigned item =
      blockIdx.x * (kThreads / kReaders) + line / kReaders * kLineQuads + threadIdx.x % kLineQuads;
  const unsigned row = quads_per_row.Quotient(item);
  const auto quad = static_cast<int>(item - row * quads_per_row.value());
  const auto query = static_cast<int>(num_heads.Quotient(row));
  const int head = static_cast<int>(row) - query * args.num_heads;

  AllowNextKernel();
  WaitForPreviousKernel();
  // Not reading what is known saves a trip to the L2.
  attention::Sequence lone;
  lone.num_queries = args.max_queries;
  const SplitSequence sequence =
      is_lone ? SplitSequence(lone, 0, splits.max_parts()) : splits.sequence(blockIdx.y);
  const int num_parts =
      sequence.num_parts > 1 && query < sequence.num_queries ? sequence.num_parts : 0;
  PartialAttention own = PartialAttention::Empty();
#pragma unroll 1
  for (int first = reader; first < num_parts; first += kReaders * kInFlight) {
    PartialAttention parts[kInFlight + 1];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      // Repeating the last part, where a test would do, keeps all the loads together.
      const int part = attention::Min(first + i * kReaders, num_parts - 1);
      const int at = splits.RowOf(sequence.first_part + part, query, head);
      parts[i] = {splits.softmax(at), splits.quads(at)[quad]};
    }
    // A weight of zero would not do for the repeats: it would turn an infinite value into NaN.
#pragma unroll
    for (int i = 1; i < kInFlight; ++i) {
      if (first + i * kReaders >= num_parts) parts[i] = PartialAttention::Empty();
    }
    parts[kInFlight] = own;
    own = PartialAttention::Merge(parts);
  }

  if constexpr (kReaders > 1) own = MergeInLaneGroup(own);
  if constexpr (kReaders * kLineQuads > kGroupLanes) {
    __shared__ PartialAttention of_group[kGroups][kLineQuads];
    if (threadIdx.x % kGroupLanes < kLineQuads) {
      of_group[threadIdx.x / kGroupLanes][threadIdx.x % kLineQuads] = own;
    }
    __syncthreads();
    PartialAttention parts[kGroups];
#pragma unroll
    for (int i = 0; i < kGroups; ++i) parts[i] = of_group[i][threadIdx.x % kLineQuads];
    own = PartialAttention::Merge(parts);
  }
  if (reader != 0 || num_parts == 0) return;
  own.Store(args, sequence.index, sequence.first_query + query, head,
            static_cast<int>(group_size.Quotient(head)), quad * Quad::kSize);
}

template <int kReaders, int kInFlight>
void Merge(const Context& context, const Attention::Args& args, const SplitResults& splits,
           bool is_lone) {
  const int quads_per_row = CeilDiv(args.value_dim, Quad::kSize);
  const int quads = args.max_queries * args.num_heads * quads_per_row;
  const dim3 grid(CeilDiv(quads, kThreads / kReaders), splits.num_sequences());
  Launch(context, MergeSplitsKernel<kReaders, kInFlight>, {grid, kThreads}, args, splits,
         Divisor(quads_per_row), Divisor(args.num_heads), Divisor(args.group_size()), is_lone);
}

}  // namespace

void MergeSplits(const Context& context, const Attention::Args& args, const SplitResults& splits,
                 bool lists_lone_sequence) {
  const bool is_lone = args.batch == 1 && !args.query_offsets && !lists_lone_sequence;
  const int usual_parts = splits.max_parts() / splits.num_sequences();
  // Four readers for each quad are worth less once they take several waves.
  const int64_t quads = int64_t{args.max_queries} * args.num_heads * splits.num_sequences() *
                        CeilDiv(args.value_dim, Quad::kSize);
  const int64_t room = int64_t{2} * kResidentBlocks * kThreads * FactsOf(context).multiprocessors;
  if (usual_parts <= (4 * quads > room ? 8 : 4)) return Merge<1, 8>(context, args, splits, is_lone);
  if (usual_parts <= 16) return Merge<4, 4>(context, args, splits, is_lone);
  if (usual_parts <= 64) return Merge<16, 4>(context, args, splits, is_lone);
  Merge<16, 8>(context, args, splits, is_lone);
}

}  // namespace infini::ops::gpu
