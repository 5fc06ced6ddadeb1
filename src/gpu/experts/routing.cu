// A warp routes a token. It keeps the experts' merits in shared memory, and takes the best one
// that is left `top_k` times. Most loops stay rolled: with few tokens each instruction runs about
// once, and fetching it is what takes the time.

#include <algorithm>

#include "gpu/base/launch.h"
#include "gpu/base/reduce.cuh"
#include "primitives/experts/experts.h"

namespace infini::ops::gpu {
namespace {

// What a warp keeps in shared memory.
struct Board {
  INFINI_OPS_HOST_DEVICE static int Words(const ExpertRouting::Args& args) {
    return args.num_experts + (args.num_groups > args.top_k ? args.num_groups : args.top_k);
  }

  float* merits;  // NaN once an expert cannot be chosen.
  float* extra;   // The groups' merits, and later the chosen ids.
};

__device__ experts::SoftmaxTerms SoftmaxTermsOf(const float* logits, int size, int lane) {
  float maximum = -HUGE_VALF;
#pragma unroll 1
  for (int i = lane; i < size; i += kWarpSize) maximum = fmaxf(maximum, logits[i]);
  maximum = WarpReduce(maximum, Max{});
  float sum = 0;
#pragma unroll 1
  for (int i = lane; i < size; i += kWarpSize) sum += expf(logits[i] - maximum);
  return {maximum, WarpReduce(sum, Sum{})};
}

// Gives the keys of some merits, best first, and leaves out NaN. A lane owns the merits that are
// its own number modulo the warp's size, and starts with the best two in registers. After those,
// the whole warp finds the lane's next, so taking all is hardly more than linear.
class BestFirst {
 public:
  __device__ BestFirst(const float* merits, int size, int lane)
      : merits_(merits), size_(size), lane_(lane) {
#pragma unroll 1
    for (int i = lane; i < size; i += kWarpSize) {
      const OrderKey key = KeyAt(i);
      second_ = std::min(second_, std::max(best_, key));
      best_ = std::min(best_, key);
    }
    __syncwarp();
  }

  __device__ OrderKey Take() {
    const OrderKey taken = WarpMin(best_);
    const auto owner = static_cast<int>(IdOf(taken) % kWarpSize);
    const bool is_own = lane_ == owner;
    if (__shfl_sync(kAllLanes, second_ == kUnknown ? 1 : 0, owner) != 0) {
      OrderKey next = kLastKey;
#pragma unroll 1
      for (int i = owner + lane_ * kWarpSize; i < size_; i += kWarpSize * kWarpSize) {
        if (const OrderKey key = KeyAt(i); key > taken) next = std::min(next, key);
      }
      next = WarpMin(next);
      if (is_own) second_ = next;
    }
    if (is_own) {
      best_ = second_;
      second_ = kUnknown;
    }
    return taken;
  }

 private:
  static constexpr OrderKey kUnknown = 0;  // Only a NaN would have this key.

  __device__ OrderKey KeyAt(int i) const {
    return merits_[i] >= -HUGE_VALF ? KeyOf(merits_[i], i) : kLastKey;
  }

  const float* merits_;
  int size_;
  int lane_;
  OrderKey best_ = kLastKey;
  OrderKey second_ = kLastKey;
};

__device__ void DropGroups(const ExpertRouting::Args& args, const Board& board, int lane) {
  const int size = args.num_experts / args.num_groups;
  __syncwarp();
#pragma unroll 1
  for (int group = lane; group < args.num_groups; group += kWarpSize) {
    board.extra[group] = args.GroupMerit(board.merits, group);
  }
  BestFirst groups(board.extra, args.num_groups, lane);
  OrderKey last_kept = 0;
#pragma unroll 1
  for (int i = 0; i < args.kept_groups; ++i) last_kept = groups.Take();
#pragma unroll 1
  for (int i = lane; i < args.num_experts; i += kWarpSize) {
    if (KeyOf(board.extra[i / size], i / size) > last_kept) board.merits[i] = NAN;
  }
}

template <typename T>
__global__ void RouteKernel(const ExpertRouting::Args args) {
  const int lane = threadIdx.x % kWarpSize;
  const int warp = threadIdx.x / kWarpSize;
  const std::int64_t warps = blockDim.x / kWarpSize;
  float* const words = DynamicSharedMemory<float>() + warp * Board::Words(args);
  const Board board{words, words + args.num_experts};
  AllowNextKernel();
  WaitForPreviousKernel();

  for (std::int64_t token = warps * blockIdx.x + warp; token < args.num_tokens;
       token += warps * gridDim.x) {
    const T* logits = static_cast<const T*>(args.logits.data) + args.logits.Offset(token);
    const auto logit_of = [&](int i) { return ToFloat(logits[i * args.logits.column_stride]); };
#pragma unroll 4
    for (int i = lane; i < args.num_experts; i += kWarpSize) board.merits[i] = logit_of(i);
    experts::SoftmaxTerms terms{};
    if (args.scoring == experts::Scoring::kSoftmax) {
      terms = SoftmaxTermsOf(board.merits, args.num_experts, lane);
    }
#pragma unroll 1
    for (int i = lane; i < args.num_experts; i += kWarpSize) {
      board.merits[i] = args.Merit(board.merits[i], i, terms);
    }
    if (args.kept_groups < args.num_groups) DropGroups(args, board, lane);

    BestFirst candidates(board.merits, args.num_experts, lane);
#pragma unroll 1
    for (int place = 0; place < args.top_k; ++place) {
      const std::uint32_t expert = IdOf(candidates.Take());
      if (place % kWarpSize == lane) board.extra[place] = BitCast<float>(expert);
    }
    __syncwarp();  // Before the next token's merits.
    const auto expert_at = [&](int place) { return BitCast<int>(board.extra[place]); };
    float best = -HUGE_VALF;
    const auto score_at = [&](int place) {
      return args.Weight(logit_of(expert_at(place)), terms, best);
    };
    const auto sum_of_scores = [&] {
      float sum = 0;
#pragma unroll 1
      for (int place = lane; place < args.top_k; place += kWarpSize) sum += score_at(place);
      return WarpReduce(sum, Sum{});
    };
    float sum = sum_of_scores();
    // `best` matters only to scores that underflow, which cannot add up to this much.
    if (args.renormalize && !(sum > 1e-9F)) {
#pragma unroll 1
      for (int place = lane; place < args.top_k; place += kWarpSize) {
        best = fmaxf(best, args.Contender(logit_of(expert_at(place))));
      }
      best = WarpReduce(best, Max{});
      sum = sum_of_scores();
    }
#pragma unroll 1
    for (int place = lane; place < args.top_k; place += kWarpSize) {
      args.Store(token, place, expert_at(place), score_at(place), sum);
    }
  }
}

bool RouteInWarps(const Context& context, const ExpertRouting::Args& args) {
  const int warps = args.num_experts <= experts::kMaxExperts / 4 ? 4 : 1;
  Launch(context, DispatchFloat(args.logits.dtype, [](auto x) { return RouteKernel<decltype(x)>; }),
         {GridFor(CeilDiv<std::int64_t>(args.num_tokens, warps)), warps * kWarpSize,
          warps * Board::Words(args) * sizeof(float)},
         args);
  return true;
}

INFINI_OPS_GPU_KERNEL(ExpertRouting, RouteInWarps, Level::kPortable,
                      Features(kRoutingRules, ExpertRouting::Feature::kGroups));

}  // namespace
}  // namespace infini::ops::gpu
