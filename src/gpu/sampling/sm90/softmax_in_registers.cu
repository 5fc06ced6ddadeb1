// `sampling_probs` with neither top-k nor top-p, which needs no search. A cluster holds a row in
// registers, and so reads it once. The bits are those of `filtered_softmax.cuh`.

#include <cstdint>

#include "gpu/base/cluster.cuh"
#include "gpu/base/sm90/cluster.cuh"
#include "gpu/sampling/logit_row.cuh"
#include "primitives/sampling/filtered_softmax.h"

namespace infini::ops::gpu {
namespace {

constexpr int kShare = 32;  // The logits of a thread.
// Two such blocks share a multiprocessor, so that one loads while the other stores. On an H200,
// half as many of twice the size take 1.2 to 1.6 times as long.
constexpr int kPreferredThreads = 512;
constexpr int kRun = kVectorSize<float>;

// A thread's share: runs of `kRun` tokens, which lie between those of the rest of its block.
template <typename T>
class HeldRow {
 public:
  __device__ explicit HeldRow(const sampling::Logits& logits)
      : size_(static_cast<int>(logits.vocabulary)),
        first_((Cluster::Rank() * blockDim.x * (kShare / kRun) + threadIdx.x) * kRun),
        step_(blockDim.x * kRun) {}

  __device__ __forceinline__ void Load(const T* logits) {
    for (auto& run : loaded_) run = {};
    ForEachRun([&](int run, int id) { loaded_[run] = Vector<T, kRun>::Load(logits + id); });
  }

  __device__ __forceinline__ void Write(const sampling::Settings& settings, float* out) {
    const float sign = settings.Sign();
    float own_best = -HUGE_VALF;
    bool has_nan = false;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const float addend = first_ + run * step_ < size_ ? 0.0F : -HUGE_VALF;
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        const float x = values_[run][i] = fmaf(ToFloat(loaded_[run][i]), sign, addend);
        own_best = fmaxf(own_best, x);
        has_nan |= isnan(x);
      }
    }
    const float best = ClusterReduce<Cluster>(has_nan ? HUGE_VALF : own_best, Max{});
    if (settings.IsGreedy() || isinf(best)) {
      KeepFirstBest(own_best);
    } else {
      Normalize(best, settings);
    }
    Cluster::Arrive();
    ForEachRun(
        [&](int run, int id) { Vector<float, kRun>::FromFloats(values_[run]).Store(out + id); });
    Cluster::Wait();
  }

 private:
  using Cluster = HardwareCluster;
  using Masses = LogitRow<T, Cluster, kPreferredThreads>;
  static constexpr int kRuns = kShare / kRun;

  __device__ __forceinline__ void Normalize(float best, const sampling::Settings& settings) {
    const float depth_scale = settings.DepthScale(), too_deep = settings.too_deep;
    std::uint64_t total = 0;
    ForEach([&](float& x, int /*id*/) {
      const float depth = (best - x) * depth_scale;
      const float kept_depth = depth < too_deep ? depth : HUGE_VALF;
      total += Masses::MassAt(kept_depth);
      x = Masses::RealMassAt(kept_depth);
    });
    const float factor = 1 / static_cast<float>(ClusterReduce<Cluster>(total, Sum{}));
    ForEach([&](float& x, int /*id*/) { x *= factor; });
  }

  __device__ __forceinline__ void KeepFirstBest(float own_best) {
    Cluster::Sync();
    const float best = ClusterReduce<Cluster>(own_best, Max{});  // Without the NaNs.
    int first = best > -HUGE_VALF ? INT32_MAX : 0;
    ForEach([&](float x, int id) { first = x == best ? min(first, id) : first; });
    first = -ClusterReduce<Cluster>(-first, Max{});
    ForEach([&](float& x, int id) { x = id == first ? 1 : 0; });
  }

  // Those within the row.
  template <typename Visit>
  __device__ __forceinline__ void ForEachRun(const Visit& visit) const {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      if (const int id = first_ + run * step_; id < size_) visit(run, id);
    }
  }

  // Also the padding of -inf past the row's end.
  template <typename Visit>
  __device__ __forceinline__ void ForEach(const Visit& visit) {
#pragma unroll
    for (int i = 0; i < kShare; ++i) {
      visit(values_[i / kRun][i % kRun], first_ + i / kRun * step_ + i % kRun);
    }
  }

  int size_, first_, step_;
  Vector<T, kRun> loaded_[kRuns];
  float values_[kRuns][kRun];
};

template <typename T>
__global__ void __launch_bounds__(kMaxBlockThreads)
    HeldSoftmaxKernel(const FilteredSoftmax::Args args) {
  __shared__ sampling::Settings settings;
  const std::int64_t index = HardwareCluster::Index();
  HeldRow<T> row(args.logits);
  AllowNextKernel();
  WaitForPreviousKernel();
  row.Load(args.logits.At<const T>(index));
  // A warp for each part, so that their loads wait side by side.
  const int part = threadIdx.x / kWarpSize;
  if (threadIdx.x % kWarpSize == 0 && part < sampling::Filters::kSettingParts) {
    args.filters.ReadSettings(index, part, settings);
  }
  __syncthreads();
  row.Write(settings, args.out.At(index));
}

bool HasRuns(const void* data, std::int64_t row_stride, std::int64_t stride, std::size_t bytes) {
  return stride == 1 && row_stride % kRun == 0 &&
         reinterpret_cast<std::uintptr_t>(data) % (kRun * bytes) == 0;
}

bool WriteDistributionsFromRegisters(const Context& context, const FilteredSoftmax::Args& args) {
  const sampling::Logits& logits = args.logits;
  const int most_blocks = FactsOf(context).largest_cluster;
  const std::int64_t needed = CeilDiv<std::int64_t>(logits.vocabulary, kShare);
  if (args.filters.HasTopK() || args.filters.HasTopP() || needed <= kPreferredThreads ||
      needed > most_blocks * kMaxBlockThreads || logits.rows > GridLimit() / most_blocks ||
      logits.vocabulary % kRun != 0 ||
      !HasRuns(logits.data, logits.row_stride, logits.token_stride,
               kDataTypeToSize.at(logits.dtype)) ||
      !HasRuns(args.out.data, args.out.strides[0], args.out.strides[1], sizeof(float))) {
    return false;
  }
  int blocks = 2;
  while (blocks < most_blocks && blocks * kPreferredThreads < needed) blocks *= 2;
  const int threads = RoundUp(CeilDiv(static_cast<int>(needed), blocks), kWarpSize);
  Launch(context,
         DispatchFloat(logits.dtype, [](auto x) { return HeldSoftmaxKernel<decltype(x)>; }),
         {static_cast<unsigned>(logits.rows * blocks), threads, 0, blocks}, args);
  return true;
}

INFINI_OPS_GPU_KERNEL(FilteredSoftmax, WriteDistributionsFromRegisters, Level::kSm90,
                      sampling::kFilters, /*priority=*/1);

}  // namespace
}  // namespace infini::ops::gpu
