// The counting sort of an expert layer's slots. A block that has placed some slots also copies
// their tokens, if the caller wants that.
//
// The sort and the start of the first product would leave the memory idle for some microseconds. So
// the blocks end by prefetching some of the chosen experts' weights to L2.

#include "gpu/experts/layer/sorted_slots.h"

#include "gpu/base/index_guard.h"
#include "gpu/base/items.cuh"
#include "gpu/base/vector.cuh"
#include "gpu/elementwise/quantize.cuh"
#include "gpu/experts/counting_sort.cuh"
#include "gpu/experts/layer/expert_of_slot.cuh"

namespace infini::ops::gpu {
namespace {

// One projection's weights, as bytes.
struct Weights {
  Weights(const Context& context, const char* name, const ProductFactor& weights)
      : data(static_cast<const char*>(weights.data)),
        expert_stride(weights.group_stride *
                      static_cast<std::int64_t>(kDataTypeToSize.at(weights.dtype))),
        format(weights.format),
        guard(context, name) {}

  __device__ const char* Of(int expert) const { return data + expert * expert_stride; }

  __device__ void CheckTag(int expert) const {
    if (format && !format.IsTagOf(Of(expert))) guard.Report(expert, kForeignTag);
  }

  const char* data;
  std::int64_t expert_stride;
  PackedFormat format;
  IndexGuard guard;
};

constexpr int kLineBytes = 128;

// The first `lines` of the experts of the first `slots`.
struct Prefetched {
  int slots;
  int lines;
};

struct Problem {
  SortPlan plan;
  ExpertOfSlot expert_at;
  Weights gate_up, down;
  Prefetched prefetched;
  int *rows, *tokens, *ends;
  const uint4* input;
  std::int64_t input_stride;
  DataType dtype;
  TokenCopies copies;
  Divisor vectors;  // Of a token.
};

__device__ void PrefetchWeights(const Problem& problem) {
  const auto [slots, lines] = problem.prefetched;
  if (slots == 0) return;
  const int blocks_per_slot = problem.plan.blocks / slots, slot = blockIdx.x / blocks_per_slot;
  if (slot >= slots) return;
  const int expert = problem.expert_at(slot);
  if (expert == problem.expert_at.none()) return;
  for (int line = blockIdx.x % blocks_per_slot * kSortThreads + threadIdx.x; line < lines;
       line += blocks_per_slot * kSortThreads) {
    Prefetch(problem.gate_up.Of(expert) + line * kLineBytes);
  }
}

// The whole warp calls, and each run of lanes holds one group of values. A `place` counts vectors,
// and is negative for none.
template <typename T>
__device__ void StoreQuantized(const TokenCopies& copies, int place, uint4 word) {
  const Vector<T, kQuantizedVectorSize> values{word};
  const float amax = WarpReduce<kVectorsPerScaleGroup>(LargestFinite(&values, 1), Max{});
  if (place < 0) return;
  const float scale = Quantizer{}.ScaleFor(amax, INFINITY);
  if (place % kVectorsPerScaleGroup == 0) copies.scales[place / kVectorsPerScaleGroup] = scale;
  static_cast<uint2*>(copies.rows)[place] = QuantizedVector<false>(values, 1 / scale);
}

// Called by the whole block, whose threads have the `count` slots from `first` on.
__device__ void CopyTokens(const Problem& problem, int first, int count, int own_row) {
  constexpr int kLoads = 4;  // In flight in each thread.
  __shared__ int rows[kSortThreads];
  rows[threadIdx.x] = own_row;
  __syncthreads();
  const auto vectors = static_cast<int>(problem.vectors.value());
  for (int done = 0; done < count * vectors; done += kLoads * kSortThreads) {
    uint4 held[kLoads] = {};
    int places[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      places[i] = -1;
      const int item = done + i * kSortThreads + static_cast<int>(threadIdx.x);
      const int slot = static_cast<int>(problem.vectors.Quotient(item));
      if (slot >= count || rows[slot] < 0) continue;
      const int vector = item - slot * vectors;
      const std::int64_t token = problem.expert_at.TokenOf(first + slot);
      held[i] = problem.input[token * problem.input_stride + vector];
      places[i] = rows[slot] * vectors + vector;
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if (done + i * kSortThreads >= count * vectors) break;
      if (problem.copies.scales == nullptr) {
        if (places[i] >= 0) static_cast<uint4*>(problem.copies.rows)[places[i]] = held[i];
      } else if (problem.dtype == DataType::kFloat16) {
        StoreQuantized<Half>(problem.copies, places[i], held[i]);
      } else {
        StoreQuantized<BFloat16>(problem.copies, places[i], held[i]);
      }
    }
  }
}

__global__ void __launch_bounds__(kSortThreads) SortSlotsKernel(const Problem problem) {
  const SortPlan& plan = problem.plan;
  const int num_experts = problem.expert_at.choices.num_experts;
  ChunkSort<ExpertOfSlot> sort(plan, problem.expert_at, /*alignment=*/1);
  WaitForPreviousKernel();
  // Any sooner, and the product's blocks would crowd onto the multiprocessors that come free first.
  AllowNextKernel();
  if (plan.Begin() == plan.End()) return PrefetchWeights(problem);

  sort.FindRuns();
  for (int expert = threadIdx.x; blockIdx.x == 0 && expert < num_experts; expert += kSortThreads) {
    problem.ends[expert] = sort.end(expert);
  }
  sort.Place([&](int slot, int expert, int row) {
    if (slot < plan.End()) problem.rows[slot] = expert < num_experts ? row : -1;
    if (row >= 0) problem.tokens[row] = problem.expert_at.TokenOf(slot);
    if (problem.copies.rows != nullptr) {
      const int first = slot - static_cast<int>(threadIdx.x);
      CopyTokens(problem, first, min(kSortThreads, plan.End() - first), row);
    }
    if (row >= 0 && expert < num_experts && row + 1 == sort.end(expert)) {
      problem.gate_up.CheckTag(expert);
      problem.down.CheckTag(expert);
    }
  });
  PrefetchWeights(problem);
}

int SlotsOf(const ExpertLayer::Args& args) {
  return static_cast<int>(args.num_tokens) * args.choices.top_k;
}

SortPlan PlanFor(const Context& context, const ExpertLayer::Args& args) {
  return {context, SlotsOf(args), args.choices.num_experts + 1, INT32_MAX};
}

// The bytes of an expert's weights, or 0 unless they are dense.
std::int64_t DenseBytesOf(const experts::Projection& projection) {
  const ProductFactor& weights = projection.b;
  if (weights.format) return weights.format.TrailerOffset();
  if (weights.row_stride != 1 || weights.column_stride != projection.k) return 0;
  return projection.n * projection.k * static_cast<std::int64_t>(kDataTypeToSize.at(weights.dtype));
}

Prefetched PlanPrefetch(const experts::Projection& gate_up, const SortPlan& plan) {
  constexpr int kMostSlots = 8;
  constexpr std::int64_t kBytes = 6 << 20;
  const int slots = std::min({plan.size, plan.blocks, kMostSlots});
  return {slots, static_cast<int>(std::min(kBytes / slots, DenseBytesOf(gate_up)) / kLineBytes)};
}

}  // namespace

std::size_t SortedSlots::BytesFor(const Context& context, const ExpertLayer::Args& args) {
  return (2 * SlotsOf(args) + args.choices.num_experts) * sizeof(int) +
         PlanFor(context, args).TableBytes();
}

SortedSlots::SortedSlots(const Context& context, const ExpertLayer::Args& args,
                         const TokenCopies& copies)
    : size_(SlotsOf(args)), scratch_(context, BytesFor(context, args)) {
  SortPlan plan = PlanFor(context, args);
  plan.table = ends() + args.choices.num_experts;
  const auto vector_size = static_cast<int>(kVectorBytes / kDataTypeToSize.at(args.dtype()));
  const ExpertOfSlot expert_at(context, args.choices);
  const Problem problem{plan,
                        expert_at,
                        Weights(context, "w1", args.gate_up.b),
                        Weights(context, "w2", args.down.b),
                        PlanPrefetch(args.gate_up, plan),
                        rows(),
                        tokens(),
                        ends(),
                        static_cast<const uint4*>(args.input.data),
                        args.input.row_stride / vector_size,
                        args.dtype(),
                        copies,
                        Divisor(args.gate_up.k / vector_size)};
  CountChunks(context, plan, expert_at);
  Launch(context, SortSlotsKernel, plan.Shape(), problem);
}

}  // namespace infini::ops::gpu
