#include "gpu/sampling/sampling.cuh"

#include <optional>

#include "gpu/base/scratch.h"

namespace infini::ops::gpu {
namespace {

constexpr int kThreads = 512;

struct RowFilters {
  std::int64_t k;
  sampling::Fraction p;
};

// Host values travel as kernel parameters, which are copied at the launch and can be captured.
struct FilterParcel {
  static constexpr int kSize = 128;

  RowFilters of_row[kSize];
};

__global__ void DeliverKernel(const FilterParcel parcel, RowFilters* destination) {
  AllowNextKernel();
  WaitForPreviousKernel();
  destination[threadIdx.x] = parcel.of_row[threadIdx.x];
}

// `destination` has room for the batch, rounded up to whole parcels.
void DeliverFilters(const Context& context, Sampling::Args& args, RowFilters* destination) {
  for (std::int64_t first = 0; first < args.batch; first += FilterParcel::kSize) {
    FilterParcel parcel{};
    for (int i = 0; i < FilterParcel::kSize && first + i < args.batch; ++i) {
      if (args.filters.k.on_host) parcel.of_row[i].k = args.filters.k.Integer(first + i);
      if (args.filters.p.on_host) parcel.of_row[i].p = args.filters.p.Part(first + i);
    }
    Launch(context, DeliverKernel, {1, FilterParcel::kSize}, parcel, destination + first);
  }
  if (args.filters.k.on_host) args.filters.k = {&destination->k, 2, DataType::kInt64};
  if (args.filters.p.on_host) args.filters.p = {&destination->p, 2, DataType::kUInt64};
}

bool SampleInBlocks(const Context& context, const Sampling::Args& args) {
  const DeviceFacts& facts = FactsOf(context);
  // A block that has its multiprocessor to itself takes twice the threads, if the row has the work.
  const std::size_t shared_bytes = kMostStaticSharedBytes + TagBytesFor(context, args, 1, kThreads);
  const bool is_alone =
      args.batch <= facts.multiprocessors ||
      (!args.filters.HasTopK() && 2 * shared_bytes > facts.shared_bytes_per_block);
  if (args.logits.dtype == DataType::kFloat64) {
    LaunchSampler(context, SampleKernel<double, SingleBlock, kThreads, 1>, kThreads, 1, args);
  } else if (is_alone && args.logits.vocabulary > 2 * kThreads * kBatchSize) {
    LaunchSampler<SingleBlock, 2 * kThreads>(context, args, 1);
  } else {
    LaunchSampler<SingleBlock, kThreads>(context, args, 1);
  }
  return true;
}

INFINI_OPS_GPU_KERNEL(Sampling, SampleInBlocks, Level::kPortable,
                      Features(kTopKTopPSampling, DataType::kFloat64));

}  // namespace

void LaunchSampler(const Context& context, void (*kernel)(Sampling::Args, IndexGuard, bool),
                   int threads, int cluster_size, Sampling::Args args) {
  std::optional<Scratch> delivered;
  if (args.filters.k.on_host || args.filters.p.on_host) {
    delivered.emplace(context,
                      RoundUp<std::size_t>(args.batch, FilterParcel::kSize) * sizeof(RowFilters));
    DeliverFilters(context, args, delivered->data<RowFilters>());
  }
  const std::size_t tag_bytes = TagBytesFor(context, args, cluster_size, threads);
  Launch(context, kernel, {GridFor(args.batch) * cluster_size, threads, tag_bytes, cluster_size},
         args, IndexGuard(context, "indices"), tag_bytes > 0);
}

}  // namespace infini::ops::gpu
