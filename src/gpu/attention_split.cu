#include "gpu/attention_split.cuh"

#include "core/strided.h"

namespace infini::ops::gpu {
namespace {

// A block finishes `kQuads` quads of one sequence. `kReaders` threads share each, and every one of
// them has `kPartsInFlight` loads under way, so that 32 parts cost one trip to the L2.
constexpr int kQuads = 32;
constexpr int kReaders = 4;
constexpr int kPartsInFlight = 8;

__global__ void __launch_bounds__(kQuads* kReaders)
    MergeSplitsKernel(Attention::Args args, SplitResults splits) {
  __shared__ PartialAttention merged[kReaders][kQuads];
  const int place = static_cast<int>(threadIdx.x) % kQuads;
  const int reader = static_cast<int>(threadIdx.x) / kQuads;
  const int item = static_cast<int>(blockIdx.x) * kQuads + place;
  const int row = item / splits.quads_per_row();
  const int quad = item % splits.quads_per_row();
  const int query = row / args.num_heads;
  const int head = row % args.num_heads;
  const int kv_head = head / args.group_size();

  AllowNextKernel();
  WaitForPreviousKernel();
  const SplitSequence sequence = splits.sequence(blockIdx.y);
  if (sequence.num_parts < 2) return;

  const int num_parts = query < sequence.num_queries ? sequence.num_parts : 0;
  PartialAttention own = PartialAttention::Empty();
#pragma unroll 1
  for (int first = reader; first < num_parts; first += kReaders * kPartsInFlight) {
    PartialAttention parts[kPartsInFlight + 1];
#pragma unroll
    for (int i = 0; i < kPartsInFlight; ++i) {
      const int part = first + i * kReaders;
      parts[i] = PartialAttention::Empty();
      if (part < num_parts) parts[i] = splits.Read(sequence.first_slot + part, row, quad);
    }
    parts[kPartsInFlight] = own;
    own = PartialAttention::Merge(parts);
  }
  merged[reader][place] = own;
  __syncthreads();

  if (reader != 0 || num_parts == 0) return;
  PartialAttention parts[kReaders];
#pragma unroll
  for (int i = 0; i < kReaders; ++i) parts[i] = merged[i][place];
  PartialAttention::Merge(parts).Store(args, sequence.index, sequence.first_query + query, head,
                                       kv_head, quad * Quad::kSize);
}

}  // namespace

void MergeSplits(const Context& context, const Attention::Args& args, const SplitResults& splits) {
  const dim3 grid(CeilDiv(splits.num_rows() * splits.quads_per_row(), kQuads),
                  splits.num_sequences());
  Launch(context, MergeSplitsKernel, {grid, kQuads * kReaders}, args, splits);
}

}  // namespace infini::ops::gpu
