// The delta rule in chunks, on Hopper: see `chunks.cuh`.

#include <algorithm>

#include "gpu/base/scratch.h"
#include "gpu/recurrent/sm90/carry.cuh"
#include "gpu/recurrent/sm90/prepare.cuh"
#include "gpu/recurrent/token_steps.h"

namespace infini::ops::gpu::chunked {
namespace {

// Blocks of short sequences have nothing to do, so past this many each block takes several tasks.
constexpr int64_t kMostBlocksPerMultiprocessor = 8;

template <typename T>
bool EncodeHeads(CUtensorMap& map, const Tensor& heads) {
  const TensorMapAxis outer[] = {{Dim(heads, 1), heads.stride(1), 1},
                                 {Dim(heads, 0), heads.stride(0), kChunkTokens}};
  return EncodeTensorMap<T>(map, heads.data(), Dim(heads, 2), outer);
}

// Two consumers share their chunks, but one runs faster alone, so use more multiprocessors first.
// On an H200 with 32 heads, one is 1.35 times as fast for one sequence, and two 1.05 times for
// eight.
template <typename T>
int ConsumersFor(const Context& context, const recurrent::DeltaRule<T>& rule, int64_t max_seqlen) {
  const int64_t parts = CeilDiv(rule.value_dim, kConsumerRows);
  const int64_t long_sequences = std::max<int64_t>(rule.batch.tokens / max_seqlen, 1);
  const bool all_fit = long_sequences * rule.heads * parts <= FactsOf(context).multiprocessors;
  return parts == 1 || all_fit ? 1 : kMaxConsumers;
}

template <typename T>
bool LaunchChunks(const Context& context, const GatedDeltaRule::Args& args) {
  CUtensorMap q_map, v_map;
  if (!EncodeHeads<T>(q_map, args.q) || !EncodeHeads<T>(v_map, args.v)) return false;
  const recurrent::DeltaRule<T> rule(args);
  const int64_t slots = Chunks::Slots(rule.batch);
  const std::size_t keys_bytes = slots * rule.key_heads * sizeof(KeyTile<T>);
  const std::size_t bytes =
      keys_bytes + slots * rule.heads * sizeof(HeadChunk<T>) + kSwizzleAlignment;
  if (bytes > AvailableScratch(context)) return false;
  const Scratch scratch(context, bytes);
  const auto address = reinterpret_cast<std::uintptr_t>(scratch.data());
  char* const tiles =
      scratch.data<char>() + (RoundUp<std::uintptr_t>(address, kSwizzleAlignment) - address);
  const Prepared<T> prepared{reinterpret_cast<KeyTile<T>*>(tiles),
                             reinterpret_cast<HeadChunk<T>*>(tiles + keys_bytes)};

  const int64_t pairs = CeilDiv<int64_t>(rule.group, kPairHeads);
  const PrepareParams<T> prepare{rule, prepared, Divisor(pairs), Divisor(rule.key_heads)};
  // Each block has kilobytes of scratch memory, so no grid is too large. A loop over chunks would
  // make the compiler keep their addresses, and spill.
  const auto grid = static_cast<unsigned>(slots * rule.key_heads * pairs);
  Launch(context, PrepareChunksKernel<T>, {grid, kWarpgroupThreads, sizeof(PrepareShared<T>)},
         prepare);
  LaunchTokenSteps(context, args, kLeastTokens);

  const int consumers = ConsumersFor(context, rule, args.max_seqlen);
  const int parts = CeilDiv(rule.value_dim, consumers * kConsumerRows);
  const CarryParams<T> carry{q_map,
                             v_map,
                             rule,
                             prepared,
                             RankedView<void, 4>(args.state),
                             args.state.dtype() == DataType::kFloat32,
                             consumers,
                             Divisor(parts),
                             Divisor(rule.heads),
                             rule.batch.sequences * rule.heads * parts};
  const int64_t blocks =
      std::min(carry.tasks, kMostBlocksPerMultiprocessor * FactsOf(context).multiprocessors);
  Launch(context, CarryStatesKernel<T>,
         {GridFor(blocks), dim3((1 + consumers) * kWarpgroupThreads), sizeof(CarryShared<T>)},
         carry);
  return true;
}

bool DeltaRuleInChunks(const Context& context, const GatedDeltaRule::Args& args) {
  const int64_t tokens = Dim(args.k, 0), key_dim = Dim(args.k, 2);
  if (!args.cu_seqlens || std::min(args.max_seqlen, tokens) < kLeastTokens) return false;
  if (tokens > INT32_MAX - kChunkTokens || key_dim > kKeyDim) return false;
  if (key_dim % kPieceSize != 0 || Dim(args.v, 2) % kPieceSize != 0) return false;
  for (const Tensor* heads : {&args.q, &args.k, &args.v, &args.out}) {
    if (!HasAlignedRows(*heads, kVectorBytes)) return false;
  }
  return DispatchHalfFloat(args.out.dtype(),
                           [&](auto zero) { return LaunchChunks<decltype(zero)>(context, args); });
}

INFINI_OPS_GPU_KERNEL(GatedDeltaRule, DeltaRuleInChunks, Level::kSm90, kHalfFloats);

}  // namespace
}  // namespace infini::ops::gpu::chunked
