// The delta rule token by token: the kernel for decode, and the general one.
//
// The rows of a state do not depend on each other. A warp keeps some rows of one head of one
// sequence in registers, through all its tokens. A group of its lanes shares `kRows` of those rows,
// and each lane has 8 columns of them.

#include "gpu/recurrent/token_steps.h"

#include "gpu/base/index_guard.h"
#include "gpu/base/row_grid.cuh"
#include "gpu/base/vector.cuh"
#include "gpu/recurrent/prefetch.cuh"
#include "primitives/recurrent/delta_rule.h"

namespace infini::ops::gpu {
namespace {

using recurrent::Sequence;

constexpr int64_t kAnyLength = INT64_MAX;
constexpr int kColumns = 8;
// The rows of a lane. On an H200, two are 1.1 times as fast with 4 warps for each multiprocessor
// (one sequence of 32 heads), and four from 8 such sequences on.
constexpr int kUsualRows = 4, kFewRows = 2, kFewWarpsPerMultiprocessor = 4;
constexpr int kVectorColumns = 4;
// About as many as start while the previous kernel runs. Their prefetch saves an H200 0.5 µs.
constexpr int kEarlyWarpsPerMultiprocessor = 16;
static_assert(kColumns * kWarpSize >= recurrent::kMaxHeadDim);

// A lane's columns come in runs of `kSize`, between which lie those of the rest of its group.
template <int kRunSize, int kLaneRows>
struct AnyShape {
  static constexpr int kSize = kRunSize, kRows = kLaneRows;
  static constexpr int kThreads = 128, kResidentBlocks = kRunSize > 1 ? 4 : 3;
  static constexpr bool kIsDecode = false;
};

// Single tokens, on dense states whose rows have `kDecodeKeyDim` columns and fill whole warps. The
// other shapes spend more instructions on sizes and strides than on arithmetic. On an H200, four
// rows a lane take 1.2 times as long for one sequence, and as long for many.
constexpr int kDecodeKeyDim = 128;
struct DecodeShape {
  static constexpr int kSize = kVectorColumns, kRows = 2;
  static constexpr int kThreads = 256, kResidentBlocks = 4;
  static constexpr bool kIsDecode = true;
};

template <typename T, typename State>
struct Problem {
  recurrent::DeltaRule<T> rule;
  RankedView<State, 4> states;
  IndexGuard guard;
  Divisor group_lanes, warps_per_head, heads, heads_per_key;
  int64_t warps, early_warps, length_limit;

  __device__ bool is_beside_chunks() const { return length_limit != kAnyLength; }
};

template <typename T, typename State, typename Shape>
class LaneRows {
  static constexpr int kSize = Shape::kSize, kRows = Shape::kRows;

 public:
  __device__ __forceinline__ LaneRows(const Problem<T, State>& problem, int64_t head,
                                      int warp_in_head)
      : problem_(problem),
        rule_(problem.rule),
        head_(head),
        key_head_(head),
        lanes_(Shape::kIsDecode ? kDecodeKeyDim / kColumns
                                : static_cast<int>(problem.group_lanes.value())),
        lane_(static_cast<int>(threadIdx.x) & (lanes_ - 1)),
        row_(problem.group_lanes.Quotient(warp_in_head * kWarpSize + threadIdx.x % kWarpSize) *
             kRows) {
    problem.heads_per_key.Split(key_head_);
  }

  __device__ __forceinline__ void PrefetchState(int64_t state) const {
    if (kSize == 1 || state == recurrent::kNoState) return;
    ForEachRun(state, [](int /*row*/, int /*run*/, State* address) { Prefetch(address); });
  }

  __device__ __forceinline__ void PrefetchToken(int64_t index) const {
    Prefetch(rule_.q.At(index, key_head_) + lane_ * kColumns);
    Prefetch(rule_.k.At(index, key_head_) + lane_ * kColumns);
    Prefetch(rule_.v.At(index, head_, min(lane_ * kColumns, rule_.value_dim - 1)));
    rule_.gates.ForEachAddress(index, head_, [](const void* address) { Prefetch(address); });
  }

  __device__ __forceinline__ void TakeSingleToken(const Sequence& sequence) {
    Step(Start(sequence), sequence.first);
    StoreState(sequence.state);
  }

  __device__ __forceinline__ void Walk(const Sequence& sequence) {
    Token next = Start(sequence);
    const recurrent::Batch& batch = rule_.batch;
#pragma unroll 1
    for (int64_t step = 0; step < sequence.length; ++step) {
      const Token token = next;
      const bool is_last = step + 1 == sequence.length;
      if (!is_last) next = Fetch(sequence.first + step + 1);
      int64_t target = is_last ? sequence.state : recurrent::kNoState;
      if (batch.has_state_per_token) target = batch.state_indices.At(sequence.index, step);
      Step(token, sequence.first + step);
      if (const recurrent::BadIndex bad = batch.CheckState(target)) {
        problem_.guard.Report(bad);
      } else if (target != recurrent::kNoState) {
        StoreState(target);
      }
    }
  }

  __device__ __forceinline__ void ClearPadding(const Sequence& sequence) const {
#pragma unroll 1
    for (int64_t token = sequence.length + lane_; token < sequence.rows; token += lanes_) {
#pragma unroll 1
      for (int row = row_; row < min(row_ + kRows, rule_.value_dim); ++row) {
        *rule_.out.At(sequence.first + token, head_, row) = T{};
      }
    }
  }

 private:
  static constexpr int kRuns = kColumns / kSize;

  // As it was loaded, so that the next one can be in flight during a step.
  struct Token {
    Vector<T, kSize> q[kRuns], k[kRuns];
    T v[kRows];
    recurrent::Gates::Bits gates;
  };

  // The sums over a row that one step needs, all from the state before it.
  struct Sums {
    float q_q, k_k, q_k, state_q[kRows], state_k[kRows];
  };

  __device__ __forceinline__ int ColumnOf(int run) const { return (run * lanes_ + lane_) * kSize; }

  __device__ __forceinline__ bool HasRow(int row) const {
    return Shape::kIsDecode || row_ + row < rule_.value_dim;
  }

  __device__ __forceinline__ bool HasRun(int run) const {
    return Shape::kIsDecode || ColumnOf(run) < rule_.key_dim;
  }

  // Vectors have a stride of 1, which saves their multiplications.
  __device__ __forceinline__ int64_t OffsetOf(int run, int64_t stride) const {
    return kSize > 1 ? ColumnOf(run) : ColumnOf(run) * stride;
  }

  template <typename Visit>
  __device__ __forceinline__ void ForEachRun(int64_t state, Visit visit) const {
    const RankedView<State, 4>& states = problem_.states;
    const int64_t row_stride = Shape::kIsDecode ? kDecodeKeyDim : states.strides[2];
    State* const first = states.At(state, head_) + row_ * row_stride;
#pragma unroll
    for (int i = 0; i < kRows * kRuns; ++i) {
      const int row = i / kRuns, run = i % kRuns;
      if (HasRow(row) && HasRun(run)) {
        visit(row, run, first + row * row_stride + OffsetOf(run, states.strides[3]));
      }
    }
  }

  // Loads the state, and meanwhile the first token.
  __device__ __forceinline__ Token Start(const Sequence& sequence) {
    Vector<State, kSize> stored[kRows][kRuns] = {};
    if (sequence.has_initial_state) {
      ForEachRun(sequence.state, [&](int row, int run, State* address) {
        stored[row][run] = Vector<State, kSize>::Load(address);
      });
    }
    const Token token = Fetch(sequence.first);
#pragma unroll
    for (int i = 0; i < kRows * kRuns; ++i) {
      stored[i / kRuns][i % kRuns].ToFloats(state_[i / kRuns][i % kRuns]);
    }
    return token;
  }

  __device__ __forceinline__ Token Fetch(int64_t index) const {
    Token token{};
    const T *const q = rule_.q.At(index, key_head_), *const k = rule_.k.At(index, key_head_);
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      if (!HasRun(run)) continue;
      token.q[run] = Vector<T, kSize>::Load(q + OffsetOf(run, rule_.q.strides[2]));
      token.k[run] = Vector<T, kSize>::Load(k + OffsetOf(run, rule_.k.strides[2]));
    }
    const T* const v = rule_.v.At(index, head_, row_);
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      if (HasRow(row)) token.v[row] = v[row * rule_.v.strides[2]];
    }
    token.gates = rule_.gates.Fetch(index, head_);
    return token;
  }

  // Each fused product is spelled out, so that all shapes round alike.
  __device__ __forceinline__ void Step(const Token& token, int64_t index) {
    float q[kRuns][kSize], k[kRuns][kSize];
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      token.q[run].ToFloats(q[run]);
      token.k[run].ToFloats(k[run]);
    }
    const recurrent::TokenGates gates = rule_.gates.Decode(token.gates);
    const Sums sums = SumOverGroup(q, k);
    const float decay = expf(gates.log_decay);
    const float q_factor = rule_.scale * rule_.NormFactor(sums.q_q);
    const float k_factor = rule_.NormFactor(sums.k_k);
    T* const out = rule_.out.At(index, head_, row_);
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const float error = fmaf(-decay * k_factor, sums.state_k[row], ToFloat(token.v[row]));
      const float update = gates.beta * error * k_factor;
#pragma unroll
      for (int i = 0; i < kColumns; ++i) {
        float& element = state_[row][i / kSize][i % kSize];
        element = fmaf(update, k[i / kSize][i % kSize], decay * element);
      }
      const T result = FromFloat<T>(q_factor * fmaf(update, sums.q_k, decay * sums.state_q[row]));
      if (lane_ == 0 && HasRow(row)) out[row * rule_.out.strides[2]] = result;
    }
  }

  // One round of shuffles for all of them, so that their latencies overlap.
  __device__ __forceinline__ Sums SumOverGroup(const float (&q)[kRuns][kSize],
                                               const float (&k)[kRuns][kSize]) const {
    Sums sums{};
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      const float query = q[i / kSize][i % kSize], key = k[i / kSize][i % kSize];
      sums.q_q += query * query;
      sums.k_k += key * key;
      sums.q_k += query * key;
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        sums.state_q[row] += state_[row][i / kSize][i % kSize] * query;
        sums.state_k[row] += state_[row][i / kSize][i % kSize] * key;
      }
    }
#pragma unroll
    for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
      if (distance >= lanes_) continue;
      const auto add = [=](float& sum) { sum += __shfl_xor_sync(kAllLanes, sum, distance); };
      add(sums.q_q);
      add(sums.k_k);
      add(sums.q_k);
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        add(sums.state_q[row]);
        add(sums.state_k[row]);
      }
    }
    return sums;
  }

  __device__ __forceinline__ void StoreState(int64_t state) const {
    ForEachRun(state, [&](int row, int run, State* address) {
      Vector<State, kSize>::FromFloats(state_[row][run]).Store(address);
    });
  }

  const Problem<T, State>& problem_;
  const recurrent::DeltaRule<T>& rule_;
  int64_t head_, key_head_;
  int lanes_, lane_, row_;
  float state_[kRows][kRuns][kSize];
};

template <typename T, typename State, typename Shape>
__global__ void __launch_bounds__(Shape::kThreads, Shape::kResidentBlocks)
    TokenStepsKernel(const Problem<T, State> problem) {
  AllowNextKernel();
  const recurrent::Batch& batch = problem.rule.batch;
  const int64_t block_warps = blockDim.x / kWarpSize;
  const int64_t first = blockIdx.x * block_warps + threadIdx.x / kWarpSize;
#pragma unroll 1
  for (int64_t warp = first; warp < problem.warps; warp += gridDim.x * block_warps) {
    int64_t index = warp;
    const int warp_in_head = static_cast<int>(problem.warps_per_head.Split(index));
    const int64_t head = problem.heads.Split(index);
    LaneRows<T, State, Shape> rows(problem, head, warp_in_head);
    if (warp < problem.early_warps) {
      // If all of a head's warps did, they would queue at the same lines.
      if (Shape::kIsDecode && warp_in_head == 0) rows.PrefetchToken(index);
      rows.PrefetchState(GuessState(batch, index));
    }
    if (Shape::kIsDecode || !problem.is_beside_chunks()) {
      WaitForPreviousKernel();
    } else {
      __threadfence();  // Acquires what the previous kernel has waited for.
    }
    const Sequence sequence =
        Shape::kIsDecode ? batch.ResolveSingleToken(index) : batch.Resolve(index);
    if (Shape::kIsDecode && sequence.length > 0) {
      rows.TakeSingleToken(sequence);
      continue;
    }
    problem.guard.Report(sequence.bad);
    rows.ClearPadding(sequence);
    if (!Shape::kIsDecode && sequence.length > 0 && sequence.length < problem.length_limit) {
      rows.Walk(sequence);
    }
  }
  // The next kernel waits only for this one, which therefore must not end before the previous one.
  if (!Shape::kIsDecode && first == 0) WaitForPreviousKernel();
}

template <typename T, typename State>
void LaunchTyped(const Context& context, const GatedDeltaRule::Args& args, int64_t length_limit) {
  const recurrent::DeltaRule<T> rule(args);
  const int lanes = ThreadsToHold(rule.key_dim, kColumns), groups = kWarpSize / lanes;
  const int64_t heads = rule.batch.count() * rule.heads;
  const int64_t multiprocessors = FactsOf(context).multiprocessors;
  const auto launch = [&](auto shape) {
    using Shape = decltype(shape);
    const int warps_per_head = CeilDiv(rule.value_dim, groups * Shape::kRows);
    const int64_t warps = heads * warps_per_head;
    const Problem<T, State> problem{rule,
                                    RankedView<State, 4>(args.state),
                                    IndexGuard(context),
                                    Divisor(lanes),
                                    Divisor(warps_per_head),
                                    Divisor(rule.heads),
                                    Divisor(rule.group),
                                    warps,
                                    kEarlyWarpsPerMultiprocessor * multiprocessors,
                                    length_limit};
    // On an H200, halved blocks are 1.08 times as fast for one sequence, and slower for many.
    const bool spreads = Shape::kIsDecode && warps <= problem.early_warps;
    const unsigned threads = spreads ? Shape::kThreads / 2 : Shape::kThreads;
    Launch(context, TokenStepsKernel<T, State, Shape>,
           {GridFor(CeilDiv<int64_t>(warps, threads / kWarpSize)), threads}, problem);
  };

  const bool has_vectors = rule.key_dim % kVectorColumns == 0 &&
                           HasAlignedRows(args.q, kVectorColumns * sizeof(T)) &&
                           HasAlignedRows(args.k, kVectorColumns * sizeof(T)) &&
                           HasAlignedRows(args.state, kVectorColumns * sizeof(State));
  if (!has_vectors) return launch(AnyShape<1, kUsualRows>{});
  if (rule.batch.has_single_tokens() && rule.key_dim == kDecodeKeyDim &&
      args.state.stride(2) == kDecodeKeyDim &&
      rule.value_dim % (groups * DecodeShape::kRows) == 0) {
    return launch(DecodeShape{});
  }
  if (heads * CeilDiv(rule.value_dim, groups * kUsualRows) <=
      kFewWarpsPerMultiprocessor * multiprocessors) {
    return launch(AnyShape<kVectorColumns, kFewRows>{});
  }
  launch(AnyShape<kVectorColumns, kUsualRows>{});
}

bool DeltaRuleByToken(const Context& context, const GatedDeltaRule::Args& args) {
  LaunchTokenSteps(context, args, kAnyLength);
  return true;
}

INFINI_OPS_GPU_KERNEL(GatedDeltaRule, DeltaRuleByToken, Level::kPortable,
                      Features(kFloats, recurrent::Feature::kSpeculation));

}  // namespace

void LaunchTokenSteps(const Context& context, const GatedDeltaRule::Args& args,
                      int64_t length_limit) {
  recurrent::DispatchTypes(args, [&](auto zero, auto state) {
    LaunchTyped<decltype(zero), decltype(state)>(context, args, length_limit);
  });
}

}  // namespace infini::ops::gpu
