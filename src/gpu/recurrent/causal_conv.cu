// A thread owns a few neighbouring channels of one segment of a sequence, and walks its tokens with
// the last inputs in registers. Only a sequence's first segment touches the state, so no other can
// find it changed.
//
// A later segment starts from the tail of the one before: its last `W - 1` inputs. In place, an
// earlier kernel saves the tails before they are overwritten.

#include "primitives/recurrent/causal_conv.h"

#include "gpu/base/index_guard.h"
#include "gpu/base/items.cuh"
#include "gpu/base/scratch.h"
#include "gpu/base/vector.cuh"
#include "gpu/elementwise/activation.cuh"
#include "gpu/recurrent/prefetch.cuh"
#include "gpu/recurrent/segments.cuh"

namespace infini::ops::gpu {
namespace {

using recurrent::Sequence;

// On an H200 with 8192 channels, 64 saves 4% for 8192 tokens, but takes 1.8 times as long for 512.
constexpr int kSegmentTokens = 32;
// About as many as start while the previous kernel runs. Only they gain from a prefetch.
constexpr unsigned kEarlyBlocks = 512;
using ConvSegments = Segments<kSegmentTokens, 1>;

// The channels of a thread, the most taps that it holds, and how many tokens it loads at once.
// Instructions bound the kernel as much as memory does, so a `kIsDense` shape leaves out the cases
// of fewer taps, and of weights or states that are not whole vectors.
struct GeneralShape {
  static constexpr int kChannels = 1, kTaps = recurrent::kMaxConvWidth, kTokensInFlight = 8;
  static constexpr bool kIsDense = false;
};
struct VectorShape {
  static constexpr int kChannels = 4, kTaps = 4, kTokensInFlight = 4;
  static constexpr bool kIsDense = false;
};
struct DenseShape {
  static constexpr int kChannels = 4, kTaps = 4, kTokensInFlight = 8;
  static constexpr bool kIsDense = true;
};

template <typename T>
struct Problem {
  recurrent::CausalConv<T> conv;
  IndexGuard guard;
  Divisor threads_per_slot;
  int64_t slots;
  bool is_split;  // Otherwise each sequence is one segment.
  bool has_dense_weights, has_dense_state;
  T* tails;  // `[slots, W - 1, C]`, or null if `x` keeps them.
};

// Rows `[begin, end)` of a sequence, counted from its first. Those from its `length` on are zeros.
struct Segment {
  template <typename T>
  __device__ __forceinline__ Segment(const Problem<T>& problem, int64_t slot)
      : slot(slot),
        sequence(problem.conv.batch.Resolve(
            problem.is_split ? ConvSegments::SequenceOf(problem.conv.batch, slot) : slot)),
        begin(problem.is_split ? ConvSegments::BeginOf(sequence, slot) : 0),
        end(problem.is_split ? min(begin + kSegmentTokens, sequence.rows) : sequence.rows) {
    if (begin < 0) begin = end = 0;
  }

  __device__ __forceinline__ int64_t computed_end() const { return min(end, sequence.length); }

  int64_t slot;
  Sequence sequence;
  int64_t begin, end;
};

template <typename T, typename Shape>
class Window {
 public:
  static constexpr int kChannels = Shape::kChannels, kTaps = Shape::kTaps, kPast = kTaps - 1;
  using Row = Vector<T, kChannels>;

  __device__ __forceinline__ Window(const Problem<T>& problem, int64_t channel)
      : problem_(problem),
        conv_(problem.conv),
        channel_(channel),
        skipped_(Shape::kIsDense ? 0 : kTaps - conv_.width) {}

  __device__ __forceinline__ void LoadWeights() {
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      bias_[c] = conv_.bias.data != nullptr ? ToFloat(*conv_.bias.At(channel_ + c)) : 0.0F;
    }
    if constexpr (kChannels > 1) {
      if (has_dense_weights()) {
#pragma unroll
        for (int c = 0; c < kChannels; ++c) {
          Vector<T, kTaps>::Load(conv_.weight.At(channel_ + c)).ToFloats(weights_[c]);
        }
        return;
      }
    }
#pragma unroll
    for (int i = 0; i < kChannels * kTaps; ++i) {
      const int c = i / kTaps, column = i % kTaps - skipped_;
      weights_[c][i % kTaps] = column >= 0 ? ToFloat(*conv_.weight.At(channel_ + c, column)) : 0.0F;
    }
  }

  __device__ __forceinline__ void Convolve(const Segment& segment) {
    const Sequence& sequence = segment.sequence;
    const int64_t end = segment.computed_end();
    if (segment.begin > 0) {
      LoadTail(segment.slot - 1, sequence.first + segment.begin);
    } else {
      LoadInitialPast(sequence);
    }
    const bool is_speculating = conv_.batch.is_speculating();
    if (is_speculating) StoreDrafts(sequence);
    Walk(sequence.first + segment.begin, end - segment.begin);
    if (segment.begin > 0 || is_speculating) return;
    if (end < sequence.length) {
      LoadTail(segment.slot + (sequence.length - 1) / kSegmentTokens,
               sequence.first + sequence.length);
    }
    StorePast(sequence, 0);
  }

  __device__ __forceinline__ void TakeSingleToken(const Sequence& sequence, Row row) {
    LoadInitialPast(sequence);
    Step(row).Store(conv_.out.At(sequence.first) + channel_);
    StorePast(sequence, 0);
  }

 private:
  __device__ bool has_dense_weights() const {
    return Shape::kIsDense || problem_.has_dense_weights;
  }
  __device__ bool has_dense_state() const { return Shape::kIsDense || problem_.has_dense_state; }

  __device__ __forceinline__ void Walk(int64_t first_row, int64_t count) {
    const T* x = conv_.x.At(first_row, channel_);
    T* out = conv_.out.At(first_row, channel_);
    // Whole batches test nothing, which lets the arithmetic of their tokens overlap.
    const auto take = [&](int tokens) {
      Row rows[Shape::kTokensInFlight];
#pragma unroll
      for (int i = 0; i < Shape::kTokensInFlight; ++i, x += conv_.x.strides[0]) {
        rows[i] = i < tokens ? Row::Load(x) : Row{};
      }
#pragma unroll
      for (int i = 0; i < Shape::kTokensInFlight; ++i, out += conv_.out.strides[0]) {
        if (i == tokens) return;
        Step(rows[i]).Store(out);
      }
    };
#pragma unroll 1
    for (; count >= Shape::kTokensInFlight; count -= Shape::kTokensInFlight) {
      // Neighbouring threads share lines, so each asks for one row of the next batch.
      const int ahead = Shape::kTokensInFlight + threadIdx.x % Shape::kTokensInFlight;
      if (ahead < count) Prefetch(x + ahead * conv_.x.strides[0]);
      take(Shape::kTokensInFlight);
    }
    if (count > 0) take(static_cast<int>(count));
  }

  __device__ __forceinline__ Row Step(Row row) {
    float newest[kChannels], sums[kChannels];
    row.ToFloats(newest);
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      float sum = bias_[c];
#pragma unroll
      for (int tap = 0; tap < kPast; ++tap) {
        // A weight of zero would not hide an infinity.
        if (tap >= skipped_) sum = fmaf(weights_[c][tap], past_[tap][c], sum);
        past_[tap][c] = tap + 1 < kPast ? past_[(tap + 1) % kPast][c] : newest[c];
      }
      sum = fmaf(weights_[c][kPast], newest[c], sum);
      const float sigmoid = SigmoidFor<T>::Of(sum);  // Cheaper than a branch around it.
      sums[c] = conv_.has_silu ? sum * sigmoid : sum;
    }
    return Row::FromFloats(sums);
  }

  // `row_at(column)` gives each of the last `W - 1` inputs, oldest first.
  template <typename RowAt>
  __device__ __forceinline__ void LoadPast(RowAt row_at) {
    Row rows[kPast];
#pragma unroll
    for (int tap = 0; tap < kPast; ++tap)
      rows[tap] = tap >= skipped_ ? row_at(tap - skipped_) : Row{};
#pragma unroll
    for (int tap = 0; tap < kPast; ++tap) rows[tap].ToFloats(past_[tap]);
  }

  __device__ __forceinline__ void LoadInitialPast(const Sequence& sequence) {
    LoadPast([&](int column) {
      return sequence.has_initial_state ? LoadState(sequence, sequence.accepted - 1 + column)
                                        : Row{};
    });
  }

  // Of the segment in `slot`, which ends before `end_row`.
  __device__ __forceinline__ void LoadTail(int64_t slot, int64_t end_row) {
    const int past = conv_.width - 1;
    LoadPast([&](int column) {
      return Row::Load(problem_.tails != nullptr
                           ? problem_.tails + (slot * past + column) * conv_.channels + channel_
                           : conv_.x.At(end_row - past + column, channel_));
    });
  }

  // Leaves out the `dropped` oldest.
  __device__ __forceinline__ void StorePast(const Sequence& sequence, int dropped) const {
#pragma unroll
    for (int tap = 0; tap < kPast; ++tap) {
      const int column = tap - skipped_ - dropped;
      if (column >= 0) StoreState(sequence, column, Row::FromFloats(past_[tap]));
    }
  }

  __device__ __forceinline__ void StoreDrafts(const Sequence& sequence) const {
    StorePast(sequence, 1);
#pragma unroll 1
    for (int64_t token = 0; token < sequence.length; ++token) {
      StoreState(sequence, conv_.width - 2 + token,
                 Row::Load(conv_.x.At(sequence.first + token, channel_)));
    }
  }

  __device__ __forceinline__ Row LoadState(const Sequence& sequence, int64_t column) const {
    const T* const first = conv_.state.At(sequence.state, channel_, column);
    if (has_dense_state()) return Row::Load(first);
    return Row::Generate([&](int c) { return first[c * conv_.state.strides[1]]; });
  }

  __device__ __forceinline__ void StoreState(const Sequence& sequence, int64_t column,
                                             Row row) const {
    T* const first = conv_.state.At(sequence.state, channel_, column);
    if (has_dense_state()) return row.Store(first);
#pragma unroll
    for (int c = 0; c < kChannels; ++c) first[c * conv_.state.strides[1]] = row[c];
  }

  const Problem<T>& problem_;
  const recurrent::CausalConv<T>& conv_;
  const int64_t channel_;
  const int skipped_;  // The first taps, which a narrower convolution lacks.
  float weights_[kChannels][kTaps], bias_[kChannels], past_[kPast][kChannels];
};

template <typename T>
__device__ __forceinline__ void PrefetchStep(const recurrent::CausalConv<T>& conv, int64_t sequence,
                                             int64_t channel) {
  Prefetch(conv.weight.At(channel));
  if (sequence < conv.batch.tokens) Prefetch(conv.x.At(sequence, channel));
  const int64_t state = GuessState(conv.batch, sequence);
  if (state == recurrent::kNoState) return;
#pragma unroll 1
  for (int column = 0; column < conv.width - 1; ++column) {
    Prefetch(conv.state.At(state, channel, column));
  }
}

// A sequence with bad offsets may have no slot, so each is checked by a slot of its own.
template <typename T>
__device__ __forceinline__ void ReportBadIndices(const Problem<T>& problem, int64_t slot) {
#pragma unroll 1
  for (int64_t index = slot; index < problem.conv.batch.sequences; index += problem.slots) {
    problem.guard.Report(problem.conv.batch.Resolve(index).bad);
  }
}

template <typename T, typename Shape>
__global__ void __launch_bounds__(kItemThreads, 2) CausalConvKernel(const Problem<T> problem) {
  ForEachPlannedItem(problem.slots * problem.threads_per_slot.value(), [&](int64_t slot) {
    const int64_t channel = problem.threads_per_slot.Split(slot) * Shape::kChannels;
    if (!problem.is_split && blockIdx.x < kEarlyBlocks) PrefetchStep(problem.conv, slot, channel);
    return [=, &problem] {
      if (channel == 0 && problem.is_split) ReportBadIndices(problem, slot);
      const Segment segment(problem, slot);
      if (channel == 0 && !problem.is_split) problem.guard.Report(segment.sequence.bad);
#pragma unroll 1
      for (int64_t row = max(segment.begin, segment.sequence.length); row < segment.end; ++row) {
        Vector<T, Shape::kChannels>{}.Store(
            problem.conv.out.At(segment.sequence.first + row, channel));
      }
      // This comes last, so that nothing else takes registers from it.
      if (segment.begin >= segment.computed_end()) return;
      Window<T, Shape> window(problem, channel);
      window.LoadWeights();
      window.Convolve(segment);
    };
  });
}

// For a batch that `has_single_tokens`.
template <typename T>
__global__ void __launch_bounds__(kItemThreads) SingleTokensKernel(const Problem<T> problem) {
  using Row = Vector<T, DenseShape::kChannels>;
  const recurrent::CausalConv<T>& conv = problem.conv;
  ForEachPlannedItem(problem.slots * problem.threads_per_slot.value(), [&](int64_t token) {
    const int64_t channel = problem.threads_per_slot.Split(token) * DenseShape::kChannels;
    if (blockIdx.x < kEarlyBlocks) PrefetchStep(conv, token, channel);
    return [=, &problem, &conv] {
      const Row row = Row::Load(conv.x.At(token) + channel);
      Window<T, DenseShape> window(problem, channel);
      window.LoadWeights();
      const Sequence sequence = conv.batch.ResolveSingleToken(token);
      if (sequence.length > 0) return window.TakeSingleToken(sequence, row);
      if (channel == 0) problem.guard.Report(sequence.bad);
      Row{}.Store(conv.out.At(token) + channel);
    };
  });
}

template <typename T, typename Shape>
__global__ void __launch_bounds__(kItemThreads) SaveTailsKernel(const Problem<T> problem) {
  using Row = Vector<T, Shape::kChannels>;
  const recurrent::CausalConv<T>& conv = problem.conv;
  ForEachItem(problem.slots * problem.threads_per_slot.value(), [&](int64_t slot) {
    const int64_t channel = problem.threads_per_slot.Split(slot) * Shape::kChannels;
    const Segment segment(problem, slot);
    const int64_t end = segment.computed_end(), past = conv.width - 1;
    if (segment.sequence.length <= kSegmentTokens || segment.begin >= end) return;
    for (int column = 0; column < past; ++column) {
      Row::Load(conv.x.At(segment.sequence.first + end - past + column, channel))
          .Store(problem.tails + (slot * past + column) * conv.channels + channel);
    }
  });
}

bool HasLongSequences(const recurrent::Batch& batch) {
  return !batch.is_speculating() && batch.tokens - batch.sequences >= kSegmentTokens;
}

template <typename T, typename Shape>
bool HasDenseWeights(const CausalConv1d::Args& args) {
  return Dim(args.weight, 1) == Shape::kTaps &&
         HasAlignedRows(args.weight, Shape::kTaps * sizeof(T));
}

template <typename T, typename Shape>
bool HasDenseState(const CausalConv1d::Args& args) {
  return HasAlignedRows(Transpose(args.conv_state, 1, 2), Shape::kChannels * sizeof(T));
}

template <typename T, typename Shape>
bool Fits(const CausalConv1d::Args& args) {
  constexpr int kBytes = Shape::kChannels * sizeof(T);
  if (Shape::kIsDense && !(HasDenseWeights<T, Shape>(args) && HasDenseState<T, Shape>(args)))
    return false;
  return Dim(args.weight, 1) <= Shape::kTaps && Dim(args.x, 1) % Shape::kChannels == 0 &&
         HasAlignedRows(args.x, kBytes) && HasAlignedRows(args.out, kBytes);
}

template <typename T, typename Shape>
void LaunchConv(const Context& context, const CausalConv1d::Args& args,
                const recurrent::CausalConv<T>& conv) {
  const recurrent::Batch& batch = conv.batch;
  const int64_t slots = ConvSegments::Slots(batch);
  const bool is_in_place = args.x.data() == args.out.data();
  const std::size_t tails_bytes =
      is_in_place ? slots * (conv.width - 1) * conv.channels * sizeof(T) : 0;
  const bool is_split = HasLongSequences(batch) && tails_bytes <= AvailableScratch(context);
  const Scratch tails(context, is_split ? tails_bytes : 0);

  const Problem<T> problem{conv,
                           IndexGuard(context),
                           Divisor(conv.channels / Shape::kChannels),
                           is_split ? slots : batch.count(),
                           is_split,
                           HasDenseWeights<T, Shape>(args),
                           HasDenseState<T, Shape>(args),
                           tails.data<T>()};
  const LaunchShape shape = ShapeForItems(problem.slots * problem.threads_per_slot.value());
  if (Shape::kIsDense && batch.has_single_tokens())
    return Launch(context, SingleTokensKernel<T>, shape, problem);
  if (problem.tails != nullptr) Launch(context, SaveTailsKernel<T, Shape>, shape, problem);
  Launch(context, CausalConvKernel<T, Shape>, shape, problem);
}

bool ConvolveSegments(const Context& context, const CausalConv1d::Args& args) {
  DispatchFloat(args.out.dtype(), [&](auto zero) {
    using T = decltype(zero);
    const recurrent::CausalConv<T> conv(args);
    if (Fits<T, DenseShape>(args)) return LaunchConv<T, DenseShape>(context, args, conv);
    if (Fits<T, VectorShape>(args)) return LaunchConv<T, VectorShape>(context, args, conv);
    LaunchConv<T, GeneralShape>(context, args, conv);
  });
  return true;
}

INFINI_OPS_GPU_KERNEL(CausalConv1d, ConvolveSegments, Level::kPortable,
                      Features(kFloats, Activation::kSilu));

}  // namespace
}  // namespace infini::ops::gpu
