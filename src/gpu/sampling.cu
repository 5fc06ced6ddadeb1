#include "gpu/sampling.cuh"

#include <optional>

#include "gpu/scratch.h"

namespace infini::ops::gpu {
namespace {

constexpr int kThreads = 512;

struct Filters {
  std::int64_t k;
  double p;
};

// Host values travel as kernel parameters, which are copied at the launch and can be captured.
struct FilterParcel {
  static constexpr int kSize = 128;

  Filters of_row[kSize];
};

__global__ void DeliverKernel(const FilterParcel parcel, Filters* destination) {
  AllowNextKernel();
  WaitForPreviousKernel();
  destination[threadIdx.x] = parcel.of_row[threadIdx.x];
}

// `destination` has room for the batch, rounded up to whole parcels.
void DeliverFilters(const Context& context, Sampling::Args& args, Filters* destination) {
  for (std::int64_t first = 0; first < args.batch; first += FilterParcel::kSize) {
    FilterParcel parcel{};
    for (int i = 0; i < FilterParcel::kSize && first + i < args.batch; ++i) {
      if (args.k.on_host) parcel.of_row[i].k = args.k.Integer(first + i);
      if (args.p.on_host) parcel.of_row[i].p = args.p.Real(first + i);
    }
    Launch(context, DeliverKernel, {1, FilterParcel::kSize}, parcel, destination + first);
  }
  if (args.k.on_host) args.k = {&destination->k, 2, DataType::kInt64};
  if (args.p.on_host) args.p = {&destination->p, 2, DataType::kFloat64};
}

bool SampleInBlocks(const Context& context, const Sampling::Args& args) {
  const auto kernel = args.dtype == DataType::kFloat64
                          ? SampleKernel<double, SoloTeam, kThreads, 1>
                          : DispatchFloat(args.dtype, [](auto x) {
                              return SampleKernel<decltype(x), SoloTeam, kThreads, 2>;
                            });
  LaunchSampler(context, kernel, kThreads, 1, args);
  return true;
}

INFINI_OPS_GPU_KERNEL(Sampling, SampleInBlocks, Level::kPortable);

}  // namespace

void LaunchSampler(const Context& context, void (*kernel)(Sampling::Args, IndexGuard), int threads,
                   int team_size, Sampling::Args args) {
  std::optional<Scratch> filters;
  if (args.k.on_host || args.p.on_host) {
    filters.emplace(context,
                    RoundUp<std::size_t>(args.batch, FilterParcel::kSize) * sizeof(Filters));
    DeliverFilters(context, args, filters->data<Filters>());
  }
  Launch(context, kernel, {GridFor(args.batch) * team_size, threads, 0, team_size}, args,
         IndexGuard(context, "indices"));
}

}  // namespace infini::ops::gpu
