#pragma once

// A thread turns one group, `kSize` pairs held in two vectors, of a few heads of one token. It
// prefetches them two heads ahead, and loads its angles once.
//
// Those vectors are half of the turning width apart in both styles, so that a warp's accesses are
// contiguous. In the NeoX style they are the two sides of the pairs; interleaved, each holds whole
// pairs. Only a group of one interleaved pair is two neighbours.
//
// A head's sum of squares is shared among neighbouring lanes. So where there may be norms, the
// items are padded to whole warps, and all threads go through the same number of heads. The
// elements of a normalized head that do not turn, its tail, are groups too.

#include <cstdint>
#include <optional>
#include <type_traits>

#include "core/ranked_view.h"
#include "gpu/base/index_guard.h"
#include "gpu/base/items.cuh"
#include "gpu/base/reduce.cuh"
#include "gpu/base/vector.cuh"
#include "primitives/cache/rotate_heads.h"

namespace infini::ops::gpu {

// Whether groups may have the size of a vector.
inline bool HasVectors(const RotateHeads::Args& args) {
  const auto size = static_cast<std::int64_t>(kVectorBytes / args.query.element_size());
  const auto angle_bytes = static_cast<std::int64_t>(size / 2 * args.cos.element_size());
  bool is_aligned = Dim(args.cos, 1) % size == 0 && args.cos.dtype() != DataType::kFloat64 &&
                    HasAlignedRows(args.cos, angle_bytes) && HasAlignedRows(args.sin, angle_bytes);
  for (const Tensor* heads : {&args.query, &args.query_out, &args.key, &args.key_out}) {
    is_aligned = is_aligned && (heads->numel() == 0 || HasAlignedRows(*heads, kVectorBytes));
  }
  return is_aligned;
}

// Whether `Rotation` can apply the norms: a head must be the groups of an aligned run of lanes, and
// begin with those that turn.
inline bool FusesNorms(const RotateHeads::Args& args) {
  if (!args.norms || !HasVectors(args)) return false;
  const auto is_vectors = [&](const std::optional<Tensor>& weight) {
    return !weight ||
           (weight->dtype() == args.query.dtype() && HasAlignedRows(*weight, kVectorBytes));
  };
  const RotateHeads::Norms& norms = *args.norms;
  const auto head_bytes = norms.query.size(3) * norms.query.element_size();
  return Dim(args.query, 3) > 0 && args.query.data() == norms.query.data() &&
         args.key.data() == norms.key.data() && head_bytes <= 2 * kVectorBytes * kWarpSize &&
         (head_bytes & (head_bytes - 1)) == 0 && is_vectors(norms.query_weight) &&
         is_vectors(norms.key_weight);
}

// The query as `Rotation` walks it: what turns, or with norms the whole heads.
inline const Tensor& WalkedQuery(const RotateHeads::Args& args) {
  return args.norms ? args.norms->query : args.query;
}

// A token's heads are split into parts of this many. Head `h` is in part `h % splits`, and a part
// has a thread for each group.
//
// On an H100, 8192 tokens of 40 heads take 64, 59 and 62 µs with 1, 2 and 4 heads a part; a call
// that does not fill the device is fastest with 1. With norms or axes a thread has more to set up,
// and on an H200, 4 are 1.1 to 1.25 times as fast as 2.
inline int HeadsPerThread(const RotateHeads::Args& args, int group_size) {
  constexpr std::int64_t kFillsDevice = 1 << 17;
  const std::int64_t all_groups = WalkedQuery(args).numel() / group_size;
  if ((args.norms || args.axes) && all_groups >= 4 * kFillsDevice) return 4;
  return all_groups < kFillsDevice ? 1 : 2;
}

// What a kernel takes beside the rotation: nothing, norms, or norms and axes. Each costs registers.
enum class Variation { kNone, kNorms, kAny };

// Calls `launch` with the least `Variation` that serves, as a constant.
template <typename Launcher>
void DispatchVariation(const RotateHeads::Args& args, Launcher launch) {
  if (args.axes) return launch(std::integral_constant<Variation, Variation::kAny>{});
  if (args.norms) return launch(std::integral_constant<Variation, Variation::kNorms>{});
  launch(std::integral_constant<Variation, Variation::kNone>{});
}

template <typename T, int kSize, Variation kVariation>
class Rotation {
  static constexpr bool kMayNormalize = kVariation != Variation::kNone && kSize > 1;
  static constexpr int kPrefetchedHeads = 2;
  static constexpr int kAxes = RotateHeads::Axes::kCount;

 public:
  using Group = Vector<T, kSize>[2];

  // One thread's work.
  struct Share {
    std::int64_t entry, step;
    bool is_key;
    bool is_padding;    // It repeats an item, and writes nothing.
    std::int64_t head;  // The first.
    std::int64_t group;
    std::int64_t columns[2];
    const T* source;  // The first vector of the first head.
    T* target;
  };

  // `args` has norms only if `FusesNorms`.
  Rotation(const Context& context, const RotateHeads::Args& args)
      : guard_(context, args.positions_name),
        positions_(args.positions),
        heads_per_thread_(HeadsPerThread(args, 2 * kSize)),
        sides_{SideOf(args.query, args.query_out), SideOf(args.key, args.key_out)},
        cos_(args.cos),
        sin_(args.sin),
        table_dtype_(args.cos.dtype()),
        max_position_(Dim(args.cos, 0)),
        pairs_(Dim(args.cos, 1)),
        groups_(Dim(WalkedQuery(args), 3) / (2 * kSize)),
        sine_sign_(args.inverse ? -1 : 1),
        is_neox_(args.is_neox),
        has_axes_(args.axes.has_value()),
        has_norms_(args.norms.has_value()),
        axes_(args.axes.value_or(RotateHeads::Axes{})) {
    if (!args.norms) return;
    const RotateHeads::Norms& norms = *args.norms;
    if (norms.query_weight) sides_[0].weight = DataAs<const T>(*norms.query_weight);
    if (norms.key_weight) sides_[1].weight = DataAs<const T>(*norms.key_weight);
    inverse_width_ = 1 / static_cast<float>(Dim(norms.query, 3));
    eps_ = norms.eps;
    if (norms.weight_bias != 0) weight_addend_ = norms.weight_bias;
  }

  // How many threads `items` take.
  INFINI_OPS_HOST_DEVICE static std::int64_t Padded(std::int64_t items) {
    return kMayNormalize ? RoundUp<std::int64_t>(items, kWarpSize) : items;
  }

  // The item of a thread, which is the last one for padding.
  __device__ __forceinline__ static std::int64_t ItemOf(std::int64_t thread, std::int64_t items) {
    return kMayNormalize && thread >= items ? items - 1 : thread;
  }

  INFINI_OPS_HOST_DEVICE std::int64_t items_per_token() const {
    return (sides_[0].splits + sides_[1].splits) * groups_.value();
  }

  // Touches no memory but to prefetch it.
  __device__ __forceinline__ Share Plan(std::int64_t entry, std::int64_t step, std::int64_t item,
                                        bool is_padding) const {
    Share share;
    share.is_padding = is_padding;
    share.entry = entry;
    share.step = step;
    share.group = groups_.Split(item);
    share.is_key = item >= sides_[0].splits;
    const Side& side = sides_[share.is_key];
    share.head = item - (share.is_key ? sides_[0].splits : 0);
    const bool are_neighbours = kSize == 1 && !is_neox_;
    share.columns[0] = share.group * (are_neighbours ? 2 : kSize);
    share.columns[1] = share.columns[0] + (are_neighbours ? 1 : pairs_);
    if (IsTail(share)) {
      share.columns[0] += pairs_;
      share.columns[1] = (groups_.value() + share.group) * kSize;
    }
    share.source = side.source.At(entry, step, share.head) + Step(side.source, share.columns[0]);
    share.target = side.target.At(entry, step, share.head) + Step(side.target, share.columns[0]);
    Prefetch(positions_.AddressOf(entry, step));
    // Every token's threads asking for the same lines would queue at one slice of L2.
    if (kMayNormalize && side.weight != nullptr && entry == 0 && step == 0) {
      Prefetch(side.weight + share.columns[0]);
      Prefetch(side.weight + share.columns[1]);
    }
#pragma unroll
    for (int ahead = 0; ahead < kPrefetchedHeads; ++ahead) {
      PrefetchHead(side, share.source, share.columns[1] - share.columns[0], share.head, ahead);
    }
    return share;
  }

  // Calls `then(head, group)` with what the output holds of each head. A position out of range
  // turns nothing.
  template <typename Then>
  __device__ __forceinline__ void Turn(const Share& share, Then then) const {
    const std::int64_t position = positions_(share.entry, share.step);
    const Side& side = sides_[share.is_key];
    const std::int64_t gap = share.columns[1] - share.columns[0];
    const T* source = share.source;
    T* target = share.target;
    Group group;
    const auto load = [&] {
      group[0] = Vector<T, kSize>::Load(source);
      group[1] = Vector<T, kSize>::Load(source + Step(side.source, gap));
    };
    load();  // In flight together with the position.
    const bool normalizes = kMayNormalize && side.weight != nullptr;
    Group weights{};
    if (normalizes) {
      weights[0] = Vector<T, kSize>::Load(side.weight + share.columns[0]);
      weights[1] = Vector<T, kSize>::Load(side.weight + share.columns[1]);
    }
    float cos[kSize] = {}, sin[kSize] = {};
    const bool turns = !IsTail(share) && LoadTokenAngles(share, position, cos, sin);
#pragma unroll
    for (int i = 0; i < kSize; ++i) sin[i] *= sine_sign_;
    std::int64_t head = share.head;
    bool has_head = !(kMayNormalize && share.is_padding);
#pragma unroll 1
    for (int round = 1;; ++round) {
      if constexpr (kVariation != Variation::kNone)
        PrefetchHead(side, source, gap, head, kPrefetchedHeads);
      if (kMayNormalize && has_norms_) Normalize(group, weights, normalizes);
      if (has_head) {
        if (turns && (kSize == 1 || is_neox_)) {
          TurnPairs<true>(group, cos, sin);
        } else if (turns) {
          TurnPairs<false>(group, cos, sin);
        }
        if (turns || normalizes) {
          group[0].Store(target);
          group[1].Store(target + Step(side.target, gap));
        }
        then(head, group);
      }
      head += side.splits;
      has_head = has_head && head < side.heads;
      if (kMayNormalize ? round == heads_per_thread_ : !has_head) return;
      source += side.source_step;
      target += side.target_step;
      if (has_head) load();
    }
  }

 private:
  // The query or the key.
  struct Side {
    RankedView<const T, 4> source;
    RankedView<T, 4> target;
    std::int64_t heads, splits;
    std::int64_t source_step, target_step;  // From one of a thread's heads to its next.
    const T* weight = nullptr;
  };

  Side SideOf(const Tensor& source, const Tensor& target) const {
    const std::int64_t splits = CeilDiv<std::int64_t>(Dim(source, 2), heads_per_thread_);
    return {RankedView<const T, 4>(source), RankedView<T, 4>(target), Dim(source, 2), splits,
            splits * source.stride(2),      splits * target.stride(2)};
  }

  // The thread's group, in the head that it takes `ahead` rounds after `head`.
  __device__ __forceinline__ static void PrefetchHead(const Side& side, const T* source,
                                                      std::int64_t gap, std::int64_t head,
                                                      int ahead) {
    if (head + ahead * side.splits >= side.heads) return;
    Prefetch(source + ahead * side.source_step);
    Prefetch(source + ahead * side.source_step + Step(side.source, gap));
  }

  __device__ __forceinline__ bool IsTail(const Share& share) const {
    return kMayNormalize && share.group * kSize >= pairs_;
  }

  template <typename View>
  __device__ __forceinline__ static std::int64_t Step(const View& view, std::int64_t columns) {
    return kSize == 1 ? columns * view.strides[3] : columns;
  }

  // A group's pairs are two runs of `kRun`, which start here. One pair is the first run alone.
  static constexpr int kRun = (kSize + 1) / 2;
  __device__ __forceinline__ std::int64_t RunStart(std::int64_t group, int run) const {
    if (kSize == 1 || is_neox_) return group * kSize + run * kRun;
    return group * kRun + run * (pairs_ / 2);
  }

  // Calls `body` with a zero of the tables' type. For whole vectors, which take no fp64.
  template <typename Body>
  __device__ __forceinline__ void DispatchTable(Body body) const {
    if (table_dtype_ == DataType::kFloat32) return body(0.0F);
    if (table_dtype_ == DataType::kBFloat16) return body(BFloat16{});
    body(Half{});
  }

  __device__ __forceinline__ void LoadAngles(std::int64_t position, std::int64_t group,
                                             float (&cos)[kSize], float (&sin)[kSize]) const {
    if constexpr (kSize == 1) {
      cos[0] = LoadFloat(cos_.data, table_dtype_, cos_.Offset(position, group));
      sin[0] = LoadFloat(sin_.data, table_dtype_, sin_.Offset(position, group));
    } else {
      const std::int64_t starts[] = {RunStart(group, 0), RunStart(group, 1)};
      DispatchTable([&](auto zero) {
        using Angle = decltype(zero);
        const Angle* const cos_row = static_cast<const Angle*>(cos_.data) + cos_.Offset(position);
        const Angle* const sin_row = static_cast<const Angle*>(sin_.data) + sin_.Offset(position);
#pragma unroll
        for (int run = 0; run < 2; ++run) {
          const auto cosines = Vector<Angle, kRun>::Load(cos_row + starts[run]);
          const auto sines = Vector<Angle, kRun>::Load(sin_row + starts[run]);
#pragma unroll
          for (int i = 0; i < kRun; ++i) {
            cos[run * kRun + i] = ToFloat(cosines[i]);
            sin[run * kRun + i] = ToFloat(sines[i]);
          }
        }
      });
    }
  }

  // Each pair's angle is loaded by itself, at the position of its axis.
  __device__ __forceinline__ void GatherAngles(const std::int64_t (&positions)[kAxes],
                                               std::int64_t group, float (&cos)[kSize],
                                               float (&sin)[kSize]) const {
    const auto pairs_on = [&](int axis) {
      return axes_.PairsOn(axis, RunStart(group, 0), kRun) |
             axes_.PairsOn(axis, RunStart(group, 1), kRun) << kRun;
    };
    const unsigned on_second = pairs_on(1), on_third = pairs_on(2);
    const auto by_axis = [=](int pair, const std::int64_t(&choices)[kAxes]) {
      if ((on_second >> pair & 1) != 0) return choices[1];
      return (on_third >> pair & 1) != 0 ? choices[2] : choices[0];
    };
    if constexpr (kSize == 1) {
      LoadAngles(by_axis(0, positions), group, cos, sin);
    } else {
      const std::int64_t rows[] = {cos_.Offset(positions[0]), cos_.Offset(positions[1]),
                                   cos_.Offset(positions[2])};
      std::int64_t runs[kSize];  // Where each pair's run starts in its row.
#pragma unroll
      for (int i = 0; i < kSize; ++i) runs[i] = by_axis(i, rows) + RunStart(group, i / kRun);
      DispatchTable([&](auto zero) {
        using Angle = decltype(zero);
#pragma unroll
        for (int i = 0; i < kSize; ++i) {
          cos[i] = ToFloat((static_cast<const Angle*>(cos_.data) + runs[i])[i % kRun]);
          sin[i] = ToFloat((static_cast<const Angle*>(sin_.data) + runs[i])[i % kRun]);
        }
      });
    }
  }

  // False if a position is out of range. `position` is that of axis 0.
  __device__ __forceinline__ bool LoadTokenAngles(const Share& share, std::int64_t position,
                                                  float (&cos)[kSize], float (&sin)[kSize]) const {
    if (kVariation != Variation::kAny || !has_axes_) {
      if (!guard_.Check(position, max_position_)) return false;
      LoadAngles(position, share.group, cos, sin);
      return true;
    }
    const std::int64_t positions[] = {position, positions_(1, share.step),
                                      positions_(2, share.step)};
#pragma unroll
    for (const std::int64_t on_axis : positions) {
      if (!guard_.Check(on_axis, max_position_)) return false;
    }
    GatherAngles(positions, share.group, cos, sin);
    return true;
  }

  // The whole warp calls, even the lanes whose side has no weight.
  __device__ __forceinline__ void Normalize(Group& group, const Group& weights,
                                            bool has_weight) const {
    float values[2][kSize], squares[2] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      group[half].ToFloats(values[half]);
#pragma unroll
      for (const float value : values[half]) squares[half] = fmaf(value, value, squares[half]);
    }
    const float sum =
        GroupReduce(squares[0] + squares[1], static_cast<int>(groups_.value()), Sum{});
    if (!has_weight) return;
    const float scale = rsqrtf(fmaf(sum, inverse_width_, eps_));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float factors[kSize];
      weights[half].ToFloats(factors);
#pragma unroll
      for (int i = 0; i < kSize; ++i) values[half][i] *= scale * (factors[i] + weight_addend_);
      group[half] = Vector<T, kSize>::FromFloats(values[half]);
    }
  }

  // Each product is spelled out, so that no compiler fuses them differently in two kernels.
  template <bool kAcrossVectors>
  __device__ __forceinline__ void TurnPairs(Group& group, const float (&cos)[kSize],
                                            const float (&sin)[kSize]) const {
    float values[2][kSize];
    group[0].ToFloats(values[0]);
    group[1].ToFloats(values[1]);
#pragma unroll
    for (int pair = 0; pair < kSize; ++pair) {
      const int first = kAcrossVectors ? pair : 2 * pair;
      // NOLINTNEXTLINE(bugprone-branch-clone): the two are the same only for vectors of one.
      const int second = first + (kAcrossVectors ? kSize : 1);
      float& x = values[first / kSize][first % kSize];
      float& y = values[second / kSize][second % kSize];
      const float turned_x = fmaf(x, cos[pair], -(y * sin[pair]));
      y = fmaf(y, cos[pair], x * sin[pair]);
      x = turned_x;
    }
    group[0] = Vector<T, kSize>::FromFloats(values[0]);
    group[1] = Vector<T, kSize>::FromFloats(values[1]);
  }

  IndexGuard guard_;
  IndexView<2> positions_;
  int heads_per_thread_;
  Side sides_[2];
  RankedView<const void, 2> cos_, sin_;
  DataType table_dtype_;
  std::int64_t max_position_;
  std::int64_t pairs_;
  Divisor groups_;
  float sine_sign_;
  bool is_neox_, has_axes_, has_norms_;
  RotateHeads::Axes axes_;
  float inverse_width_ = 0, eps_ = 0;
  float weight_addend_ = -0.0F;  // Unlike 0, it changes no number.
};

}  // namespace infini::ops::gpu
