// `linear` for up to 64 rows at the speed of memory. Weights take the 64-row side of `wgmma`, and
// tokens its narrow side. One block per multiprocessor walks its tiles of weights: one thread
// streams them, with the matching input, through a ring in shared memory, and a warpgroup
// multiplies. With few weights, the blocks of a cluster share one tile's sum.
//
// Memory is kept busy between kernels as well: a block lets the next kernel move in shortly before
// it ends, and begins by prefetching weights to L2 while the kernels before it finish.

#include <algorithm>
#include <cstdint>

#include "gpu/base/launch.h"
#include "gpu/base/sm90/cluster.cuh"
#include "gpu/base/sm90/ptx.cuh"
#include "gpu/base/sm90/ring.cuh"
#include "gpu/base/sm90/tensor_map.cuh"
#include "gpu/base/sm90/wgmma.cuh"
#include "gpu/product/epilogue.cuh"
#include "gpu/product/layout.h"
#include "gpu/product/sm90/streaming/plan.h"
#include "primitives/product/gated_product.h"

namespace infini::ops::gpu {
namespace {

using Plan = StreamingPlan;

constexpr int kConsumerWarps = 4;
constexpr int kConsumerThreads = kConsumerWarps * 32;
constexpr int kThreads = kConsumerThreads + 32;
constexpr int kSwizzleBytes = 1024;

// Both maps are [slab, row, 64 elements], so one copy brings all the slabs of a step.
struct Maps {
  CUtensorMap weights;
  CUtensorMap input;
};

struct Problem {
  Maps slabs;
  Maps tail;  // The last `k % 64` terms, as one slab. They are a step after the cluster's last.
  MatrixProduct::Args args;
  Plan plan;
  bool is_gated;
  int columns;    // Of `out`.
  int all_steps;  // Not counting the tail.

  __device__ int FirstRow(int tile, int panel) const {
    return is_gated ? tile * plan.panel_rows + panel * columns
                    : (tile * plan.panels + panel) * plan.panel_rows;
  }
};

__device__ __forceinline__ int FirstTile() { return HardwareCluster::Index(); }

// This block's part of every sum.
struct Steps {
  __device__ explicit Steps(const Problem& problem)
      : first(HardwareCluster::Rank() * problem.plan.steps),
        end(min(first + problem.plan.steps, problem.all_steps)),
        has_tail(problem.args.k % kSlabColumns != 0 &&
                 HardwareCluster::Rank() + 1 == problem.plan.cluster_size) {}

  int first;
  int end;
  bool has_tail;
};

using Barriers = RingBarriers<Plan::kMaxStages>;

// A place in the ring. A stage holds the panels, then the input, each slab after slab.
struct Cursor {
  __device__ void Advance(const Plan& plan) {
    if (++stage == plan.stages) stage = 0, lap ^= 1;
  }
  __device__ uint32_t address(const Plan& plan) const { return ring + stage * plan.stage_bytes(); }

  uint32_t ring;
  int stage = 0;
  uint32_t lap = 0;
};

template <int kPanels>
__device__ __forceinline__ void Produce(const Problem& problem, Barriers& barriers, Cursor cursor) {
  const Plan& plan = problem.plan;
  const Steps steps(problem);
  for (int step = steps.first; step < steps.first + plan.prefetched_steps; ++step) {
    for (int panel = 0; panel < kPanels; ++panel) {
      TmaPrefetch(problem.slabs.weights, 0, problem.FirstRow(FirstTile(), panel),
                  step * plan.step_slabs);
    }
  }
  // Between them the blocks prefetch the input too, or all would miss each part of it at once.
  if (FirstTile() < plan.steps) {
    TmaPrefetch(problem.slabs.input, 0, 0, (steps.first + FirstTile()) * plan.step_slabs);
  }
  WaitForPreviousKernel();

  for (int tile = FirstTile(); tile < plan.tiles; tile += plan.clusters) {
    const auto fetch = [&](const Maps& maps, int slab, int bytes) {
      barriers.empty[cursor.stage].Wait(cursor.lap ^ 1);
      Mbarrier& full = barriers.full[cursor.stage];
      full.ArriveExpectTx(bytes);
      uint32_t address = cursor.address(plan);
      for (int panel = 0; panel < kPanels; ++panel, address += plan.panel_bytes()) {
        TmaLoad(address, maps.weights, full, 0, problem.FirstRow(tile, panel), slab,
                CachePolicy::kEvictFirst);
      }
      TmaLoad(address, maps.input, full, 0, 0, slab, CachePolicy::kEvictNormal);
      cursor.Advance(plan);
    };
    const bool is_last_tile = tile + plan.clusters >= plan.tiles;
    for (int step = steps.first; step < steps.end; ++step) {
      if (is_last_tile && step + plan.closing_steps >= steps.end) AllowNextKernel();
      fetch(problem.slabs, step * plan.step_slabs, plan.stage_bytes());
    }
    if (steps.has_tail) fetch(problem.tail, 0, plan.stage_bytes() / plan.step_slabs);
  }
}

// A thread's sums: for each panel and 8 tokens, two rows 8 apart by two neighbouring tokens.
template <int kTokens, int kPanels>
struct Sums {
  __device__ __forceinline__ void Pin() {
#pragma unroll
    for (auto& panel : of) PinRegisters(panel);
  }

  __device__ __forceinline__ void Add(const Sums& other) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
#pragma unroll
      for (int i = 0; i < kTokens / 2; ++i) of[panel][i] += other.of[panel][i];
    }
  }

  alignas(float4) float of[kPanels][kTokens / 2] = {};
};

// Where this thread's sum `i` of a panel belongs.
__device__ __forceinline__ int RowOf(int i) {
  return static_cast<int>(threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4) + i / 2 % 2 * 8;
}
__device__ __forceinline__ int TokenOf(int i) {
  return static_cast<int>(threadIdx.x % 4 * 2) + i / 4 * 8 + i % 2;
}

// `wgmma` reads 64 rows however short the panel. The surplus only reaches sums that nobody stores.
// A stage has sums of its own, which keeps them far below `kLongestTruncatedSum`.
template <typename T, int kTokens, int kPanels>
__device__ __forceinline__ Sums<kTokens, kPanels> MultiplyStage(const Plan& plan, uint32_t stage,
                                                                int slabs_left) {
  Sums<kTokens, kPanels> sums;
  uint64_t weights = WgmmaDescriptor(stage);
  uint64_t input = AdvanceDescriptor(weights, kPanels * plan.panel_bytes());
  sums.Pin();
#pragma unroll 1
  do {
    WgmmaFence();
#pragma unroll
    for (int bytes = 0; bytes < Plan::kSlabBytes; bytes += 32) {
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        Wgmma<T>(sums.of[panel], AdvanceDescriptor(weights, panel * plan.panel_bytes() + bytes),
                 AdvanceDescriptor(input, bytes), /*accumulate=*/true);
      }
    }
    WgmmaCommit();
    weights = AdvanceDescriptor(weights, plan.panel_rows * Plan::kSlabBytes);
    input = AdvanceDescriptor(input, kTokens * Plan::kSlabBytes);
  } while (--slabs_left > 0);
  WgmmaWait<0>();
  sums.Pin();
  return sums;
}

// Starting from the addend hides its loads behind the first weights. Places outside the problem
// read its edge, so that no load waits on a branch.
template <typename T, int kTokens, int kPanels>
__device__ __forceinline__ void StartFromAddend(Sums<kTokens, kPanels>& sums,
                                                const Problem& problem, int tile) {
  const MatrixProduct::Args& args = problem.args;
#pragma unroll
  for (int i = 0; i < kTokens / 2; ++i) {
    const int token = min(TokenOf(i), static_cast<int>(args.m) - 1);
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      const int column =
          min(problem.FirstRow(tile, panel) + RowOf(i), static_cast<int>(args.n) - 1);
      sums.of[panel][i] = args.beta * ToFloat(*args.addend.At<const T>(0, token, column));
    }
  }
}

// Given an `if`, the compiler branches around every store and recomputes its address inside.
__device__ __forceinline__ void StoreIf(bool condition, void* address, uint16_t bits) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.b16 [%1], %2; }" ::"r"(
                   static_cast<int>(condition)),
               "l"(address), "h"(bits)
               : "memory");
}

// Stores `value(i)` for each of this thread's sums in a panel.
template <typename T, int kTokens, typename Value>
__device__ __forceinline__ void StorePanel(const Problem& problem, int first_column, Value value) {
  const MatrixView& out = problem.args.out;
  const int rows = min(problem.plan.panel_rows, problem.columns - first_column);
  const int tokens = static_cast<int>(problem.args.m);
  T* pair = out.At<T>(0, TokenOf(0), 0) + first_column + RowOf(0);
#pragma unroll
  for (int i = 0; i < kTokens / 2; ++i) {
    StoreIf(RowOf(i) < rows && TokenOf(i) < tokens, pair + i % 2 * out.row_stride + i / 2 % 2 * 8,
            value(i).bits);
    if (i % 4 == 3) pair += 8 * out.row_stride;
  }
}

template <typename T, int kTokens, int kPanels>
__device__ __forceinline__ void StoreTile(const Sums<kTokens, kPanels>& sums,
                                          const Problem& problem, int tile) {
  if (kPanels == 2 && problem.is_gated) {
    StorePanel<T, kTokens>(problem, problem.FirstRow(tile, 0), [&](int i) {
      return SiluTimes(FromFloat<T>(sums.of[0][i]), FromFloat<T>(sums.of[kPanels - 1][i]));
    });
    return;
  }
#pragma unroll
  for (int panel = 0; panel < kPanels; ++panel) {
    StorePanel<T, kTokens>(problem, problem.FirstRow(tile, panel),
                           [&](int i) { return FromFloat<T>(sums.of[panel][i]); });
  }
}

// Each warp's rows are finished by one block of the cluster, which adds the parts in order.
template <typename T, int kTokens, int kPanels>
__device__ __forceinline__ void StoreSharedTile(Sums<kTokens, kPanels>& sums,
                                                const Problem& problem) {
  constexpr int kQuads = kTokens / 8;
  auto* const own = DynamicSharedMemory<float4>() + threadIdx.x;
  const auto quad_of = [](auto& sums, int i) -> float4& {
    return reinterpret_cast<float4*>(sums.of[i / kQuads])[i % kQuads];
  };
  BarSync(1, kConsumerThreads);  // Every warp is done with the ring.
#pragma unroll
  for (int i = 0; i < kPanels * kQuads; ++i) own[i * kConsumerThreads] = quad_of(sums, i);
  HardwareCluster::Sync();
  const bool finishes = UniformWarpIndex() % problem.plan.cluster_size == HardwareCluster::Rank();
  if (finishes) {
    sums = {};
#pragma unroll 2
    for (int rank = 0; rank < problem.plan.cluster_size; ++rank) {
      Sums<kTokens, kPanels> part;
#pragma unroll
      for (int i = 0; i < kPanels * kQuads; ++i) {
        quad_of(part, i) = HardwareCluster::Read(rank, own[i * kConsumerThreads]);
      }
      sums.Add(part);
    }
    StoreTile<T>(sums, problem, FirstTile());
  }
  HardwareCluster::Arrive();
  HardwareCluster::Wait();
}

template <typename T, int kTokens, int kPanels>
__global__ void __launch_bounds__(kThreads)
    StreamingProductKernel(const __grid_constant__ Problem problem) {
  __shared__ Barriers barriers;
  const Plan& plan = problem.plan;
  Cursor cursor{RoundUp<uint32_t>(SharedAddress(DynamicSharedMemory<char>()), kSwizzleBytes)};
  if (threadIdx.x == 0) {
    for (int stage = 0; stage < Plan::kMaxStages; ++stage) {
      barriers.full[stage].Init(1);
      barriers.empty[stage].Init(kConsumerWarps);
    }
    FenceMbarrierInit();
  } else if (threadIdx.x == kConsumerThreads) {
    PrefetchTensorMap(problem.slabs.weights);
    PrefetchTensorMap(problem.slabs.input);
  }
  __syncthreads();

  if (UniformWarpIndex() == kConsumerWarps) {
    // The other lanes must exit. If they run on, they overwrite the producer's uniform registers.
    if (ElectOne()) Produce<kPanels>(problem, barriers, cursor);
    return;
  }

  const Steps steps(problem);
  const int count = max(steps.end - steps.first, 0);
  WaitForPreviousKernel();
  for (int tile = FirstTile(); tile < plan.tiles; tile += plan.clusters) {
    Sums<kTokens, kPanels> sums;
    if (problem.args.addend.data != nullptr && steps.first == 0)
      StartFromAddend<T>(sums, problem, tile);
    for (int step = 0; step < count + steps.has_tail; ++step, cursor.Advance(plan)) {
      barriers.full[cursor.stage].Wait(cursor.lap);
      const auto of_stage = MultiplyStage<T, kTokens, kPanels>(plan, cursor.address(plan),
                                                               step < count ? plan.step_slabs : 1);
      if (threadIdx.x % 32 == 0) barriers.empty[cursor.stage].Arrive();
      sums.Add(of_stage);
    }
    plan.cluster_size == 1 ? StoreTile<T>(sums, problem, tile) : StoreSharedTile<T>(sums, problem);
  }
}

template <typename T, int kTokens = 8>
auto KernelFor(const Plan& plan) {
  if constexpr (kTokens < kFewRows) {
    if (plan.tokens > kTokens) return KernelFor<T, 2 * kTokens>(plan);
  }
  return plan.panels == 1 ? StreamingProductKernel<T, kTokens, 1>
                          : StreamingProductKernel<T, kTokens, 2>;
}

// Describes `slabs` slabs of `terms` terms each, from term `first` on.
bool Encode(Maps& maps, const Problem& problem, std::int64_t first, int terms,
            const TensorMapAxis& slabs) {
  const MatrixProduct::Args& args = problem.args;
  return EncodeTensorMap(maps.weights, args.b.At<const uint16_t>(0, first, 0), terms,
                         {{args.n, args.b.column_stride, problem.plan.panel_rows}, slabs}) &&
         EncodeTensorMap(maps.input, args.a.At<const uint16_t>(0, 0, first), terms,
                         {{args.m, args.a.row_stride, problem.plan.tokens}, slabs});
}

bool LaunchStreaming(const Context& context, const MatrixProduct::Args& args, bool is_gated) {
  if (args.dtype == DataType::kFloat32 || !HasFewRows(args) || !IsVectorLinear(args) ||
      args.k < kSlabColumns || args.alpha != 1 || args.out.column_stride != 1 ||
      std::max(args.n, args.k) > INT32_MAX / 2) {
    return false;
  }
  const int n = static_cast<int>(args.n), slabs = static_cast<int>(args.k / kSlabColumns);
  const auto tail = static_cast<int>(args.k % kSlabColumns);
  const Plan plan =
      PlanStreaming(static_cast<int>(args.m), n, slabs, is_gated, FactsOf(context).multiprocessors);
  Problem problem{
      {}, {}, args, plan, is_gated, is_gated ? n / 2 : n, CeilDiv(slabs, plan.step_slabs)};
  if (!Encode(problem.slabs, problem, 0, kSlabColumns, {slabs, kSlabColumns, plan.step_slabs}) ||
      (tail > 0 && !Encode(problem.tail, problem, args.k - tail, tail, {1, 0, 1}))) {
    return false;
  }
  const int overread_rows =
      std::max(0, Plan::kMaxPanelRows - plan.panel_rows - plan.tokens * plan.step_slabs);
  const int ring_bytes =
      kSwizzleBytes + plan.stages * plan.stage_bytes() + overread_rows * Plan::kSlabBytes;
  const int sums_bytes = plan.panels * Plan::kMaxPanelRows * plan.tokens * sizeof(float);
  Launch(context,
         args.dtype == DataType::kFloat16 ? KernelFor<Half>(plan) : KernelFor<BFloat16>(plan),
         {dim3(plan.clusters * plan.cluster_size), kThreads,
          static_cast<std::size_t>(std::max(ring_bytes, sums_bytes)), dim3(plan.cluster_size)},
         problem);
  return true;
}

bool StreamingProduct(const Context& context, const MatrixProduct::Args& args) {
  return LaunchStreaming(context, args, /*is_gated=*/false);
}

bool StreamingGatedProduct(const Context& context, const GatedProduct::Args& args) {
  return LaunchStreaming(context, args.product, /*is_gated=*/true);
}

INFINI_OPS_GPU_KERNEL(MatrixProduct, StreamingProduct, Level::kSm90, Features());
INFINI_OPS_GPU_KERNEL(GatedProduct, StreamingGatedProduct, Level::kSm90, Features());

}  // namespace
}  // namespace infini::ops::gpu
