#pragma once

// A thread turns one group, `kSize` pairs held in two vectors, of a few heads of one token. It
// prefetches them all and loads its angles once.
//
// Those vectors are half of the turning width apart in both styles, so that a warp's accesses are
// contiguous. In the NeoX style they are the two sides of the pairs; interleaved, each holds whole
// pairs. Only a group of one interleaved pair is two neighbours.
//
// With `kExtended` it also takes axes and norms. To normalize, a thread takes one head, whose sum
// of squares it shares with the neighbouring lanes. So the items are padded to whole warps.

#include <cstdint>
#include <optional>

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

// Whether `Rotation` can apply the norms: a head must be the groups of an aligned run of lanes.
inline bool FusesNorms(const RotateHeads::Args& args) {
  if (!args.norms || !HasVectors(args)) return false;
  const auto is_vectors = [&](const std::optional<Tensor>& weight) {
    return !weight ||
           (weight->dtype() == args.query.dtype() && HasAlignedRows(*weight, kVectorBytes));
  };
  const std::int64_t width = Dim(args.query, 3);
  const auto groups =
      static_cast<std::int64_t>(width * args.query.element_size() / (2 * kVectorBytes));
  return width == Dim(args.norms->query, 3) && groups <= kWarpSize &&
         (groups & (groups - 1)) == 0 && is_vectors(args.norms->query_weight) &&
         is_vectors(args.norms->key_weight);
}

// Into how many parts a token's heads are split. Head `h` is in part `h % splits`, and a part has a
// thread for each group.
//
// On an H100, 8192 tokens of 40 heads take 64, 59 and 62 µs with 1, 2 and 4 heads a part; a call
// that does not fill the device is fastest with 1.
inline std::int64_t HeadSplitsFor(std::int64_t heads, std::int64_t all_groups) {
  constexpr std::int64_t kFillsDevice = 1 << 17;
  return CeilDiv<std::int64_t>(heads, all_groups < kFillsDevice ? 1 : 2);
}

template <typename T, int kSize, bool kExtended>
class Rotation {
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
        sides_{SideOf(args, args.query, args.query_out), SideOf(args, args.key, args.key_out)},
        cos_(args.cos),
        sin_(args.sin),
        table_dtype_(args.cos.dtype()),
        max_position_(Dim(args.cos, 0)),
        pairs_(Dim(args.cos, 1)),
        groups_(pairs_ / kSize),
        sine_sign_(args.inverse ? -1 : 1),
        is_neox_(args.is_neox),
        has_axes_(args.axes.has_value()),
        has_norms_(args.norms.has_value()),
        axes_(args.axes.value_or(RotateHeads::Axes{})) {
    if (!args.norms) return;
    const RotateHeads::Norms& norms = *args.norms;
    if (norms.query_weight) sides_[0].weight = DataAs<const T>(*norms.query_weight);
    if (norms.key_weight) sides_[1].weight = DataAs<const T>(*norms.key_weight);
    eps_ = norms.eps;
    if (norms.weight_bias != 0) weight_addend_ = norms.weight_bias;
  }

  // How many threads `items` take.
  INFINI_OPS_HOST_DEVICE static std::int64_t Padded(std::int64_t items) {
    return kExtended ? RoundUp<std::int64_t>(items, kWarpSize) : items;
  }

  // The item of a thread, which is the last one for padding.
  __device__ __forceinline__ static std::int64_t ItemOf(std::int64_t thread, std::int64_t items) {
    return kExtended && thread >= items ? items - 1 : thread;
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
    share.source = side.source.At(entry, step, share.head) + Step(side.source, share.columns[0]);
    share.target = side.target.At(entry, step, share.head) + Step(side.target, share.columns[0]);
    Prefetch(positions_.AddressOf(entry, step));
    if (kExtended && side.weight != nullptr) {
      Prefetch(side.weight + share.columns[0]);
      Prefetch(side.weight + share.columns[1]);
    }
    const T* source = share.source;
#pragma unroll 1
    for (std::int64_t head = share.head; head < side.heads; head += side.splits) {
      Prefetch(source);
      Prefetch(source + Step(side.source, share.columns[1] - share.columns[0]));
      source += side.source_step;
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
    const bool normalizes = kExtended && side.weight != nullptr;
    Group weights{};
    if (normalizes) {
      weights[0] = Vector<T, kSize>::Load(side.weight + share.columns[0]);
      weights[1] = Vector<T, kSize>::Load(side.weight + share.columns[1]);
    }
    bool turns = guard_.Check(position, max_position_);
    float cos[kSize] = {}, sin[kSize] = {};
    if (turns) LoadAngles(position, share.group * kSize, cos, sin);
    if constexpr (kExtended) {
      if (has_axes_ && turns) turns = LoadOtherAxes(share, cos, sin);
      if (has_norms_) {
        const float factor = NormFactor(group);
        if (normalizes) Normalize(group, weights, factor);
      }
      if (share.is_padding) return;
    }
#pragma unroll
    for (int i = 0; i < kSize; ++i) sin[i] *= sine_sign_;
#pragma unroll 1
    for (std::int64_t head = share.head;;) {
      if (turns) {
        if (kSize == 1 || is_neox_) {
          TurnPairs<true>(group, cos, sin);
        } else {
          TurnPairs<false>(group, cos, sin);
        }
      }
      if (turns || normalizes) {
        group[0].Store(target);
        group[1].Store(target + Step(side.target, gap));
      }
      then(head, group);
      head += side.splits;
      if (head >= side.heads) return;
      source += side.source_step;
      target += side.target_step;
      load();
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

  static Side SideOf(const RotateHeads::Args& args, const Tensor& source, const Tensor& target) {
    const auto all_groups = static_cast<std::int64_t>(args.query.numel() / (2 * kSize));
    const std::int64_t splits =
        args.norms ? Dim(source, 2) : HeadSplitsFor(Dim(source, 2), all_groups);
    return {RankedView<const T, 4>(source), RankedView<T, 4>(target), Dim(source, 2), splits,
            splits * source.stride(2),      splits * target.stride(2)};
  }

  template <typename View>
  __device__ __forceinline__ static std::int64_t Step(const View& view, std::int64_t columns) {
    return kSize == 1 ? columns * view.strides[3] : columns;
  }

  __device__ __forceinline__ void LoadAngles(std::int64_t position, std::int64_t column,
                                             float (&cos)[kSize], float (&sin)[kSize]) const {
    if constexpr (kSize == 1) {
      cos[0] = LoadFloat(cos_.data, table_dtype_, cos_.Offset(position, column));
      sin[0] = LoadFloat(sin_.data, table_dtype_, sin_.Offset(position, column));
    } else {
      constexpr int kHalf = kSize / 2;
      const std::int64_t first = is_neox_ ? column : column / 2;
      const std::int64_t gap = is_neox_ ? kHalf : pairs_ / 2;
      const auto load = [&](auto zero) {
        using Angle = decltype(zero);
        const Angle* const cos_row = static_cast<const Angle*>(cos_.data) + cos_.Offset(position);
        const Angle* const sin_row = static_cast<const Angle*>(sin_.data) + sin_.Offset(position);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const auto cosines = Vector<Angle, kHalf>::Load(cos_row + first + half * gap);
          const auto sines = Vector<Angle, kHalf>::Load(sin_row + first + half * gap);
#pragma unroll
          for (int i = 0; i < kHalf; ++i) {
            cos[half * kHalf + i] = ToFloat(cosines[i]);
            sin[half * kHalf + i] = ToFloat(sines[i]);
          }
        }
      };
      if (table_dtype_ == DataType::kFloat32) return load(0.0F);
      if (table_dtype_ == DataType::kBFloat16) return load(BFloat16{});
      load(Half{});
    }
  }

  // Replaces the angles of the pairs that are not on axis 0. False if a position is out of range.
  __device__ __forceinline__ bool LoadOtherAxes(const Share& share, float (&cos)[kSize],
                                                float (&sin)[kSize]) const {
    const std::int64_t positions[] = {positions_(1, share.step), positions_(2, share.step)};
    if (!guard_.Check(positions[0], max_position_) || !guard_.Check(positions[1], max_position_))
      return false;
    constexpr int kHalf = (kSize + 1) / 2;
    const bool is_one_run = kSize == 1 || is_neox_;
    const std::int64_t first = share.group * (is_one_run ? kSize : kHalf);
    const std::int64_t gap = is_one_run ? kHalf : pairs_ / 2;
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      const std::int64_t pair = first + i / kHalf * gap + i % kHalf;
      const int axis = axes_.AxisOf(pair);
      if (axis == 0) continue;
      const std::int64_t position = axis == 1 ? positions[0] : positions[1];
      cos[i] = LoadFloat(cos_.data, table_dtype_, cos_.Offset(position, pair));
      sin[i] = LoadFloat(sin_.data, table_dtype_, sin_.Offset(position, pair));
    }
    return true;
  }

  // One over the head's root mean square. The whole warp calls.
  __device__ __forceinline__ float NormFactor(const Group& group) const {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < 2 * kSize; ++i) {
      const float value = ToFloat(group[i / kSize][i % kSize]);
      squares = fmaf(value, value, squares);
    }
    squares = GroupReduce(squares, static_cast<int>(groups_.value()), Sum{});
    return rsqrtf(squares / static_cast<float>(2 * pairs_) + eps_);
  }

  __device__ __forceinline__ void Normalize(Group& group, const Group& weights,
                                            float factor) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      group[half] = Vector<T, kSize>::Generate([&](int i) {
        return ToFloat(group[half][i]) * factor * (ToFloat(weights[half][i]) + weight_addend_);
      });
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
  Side sides_[2];
  RankedView<const void, 2> cos_, sin_;
  DataType table_dtype_;
  std::int64_t max_position_;
  std::int64_t pairs_;
  Divisor groups_;
  float sine_sign_;
  bool is_neox_, has_axes_, has_norms_;
  RotateHeads::Axes axes_;
  float eps_ = 0;
  float weight_addend_ = -0.0F;  // Unlike 0, it changes no number.
};

}  // namespace infini::ops::gpu
