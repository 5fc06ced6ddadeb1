// A thread takes whole tokens. It widens a token's angles once, and then turns all of its heads.

#include "primitives/cache/rotate_heads.h"

#include "core/ranked_view.h"
#include "cpu/base/kernel.h"
#include "cpu/base/parallel.h"
#include "cpu/base/simd.h"

namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL {
namespace {

// One token's cosines and sines as floats. Interleaved pairs get a factor for each element:
// (cos, cos) and (-sin, sin).
class Angles {
 public:
  explicit Angles(const RotateHeads::Args& args)
      : args_(args),
        pairs_(Dim(args.cos, 1)),
        capacity_(RoundUp<int64_t>(2 * pairs_, kLanes)),
        floats_(2 * capacity_) {
    __builtin_memset(floats_.data(), 0, 2 * capacity_ * sizeof(float));
  }

  // Both can be read in whole vectors.
  float* cos() const { return floats_.data(); }
  float* sin() const { return floats_.data() + capacity_; }

  void MoveTo(const IndexView<2>& positions, int64_t entry, int64_t step) const {
    const float sign = args_.inverse ? -1 : 1;
    if (args_.axes) {
      const RankedView<const void, 2> cosines(args_.cos), sines(args_.sin);
      for (int64_t i = 0; i < pairs_; ++i) {
        const int64_t position = positions(args_.axes->AxisOf(i), step);
        cos()[i] = LoadFloat(cosines.data, args_.cos.dtype(), cosines.Offset(position, i));
        sin()[i] = sign * LoadFloat(sines.data, args_.sin.dtype(), sines.Offset(position, i));
      }
    } else {
      Widen(args_.cos, positions(entry, step), 1, cos());
      Widen(args_.sin, positions(entry, step), sign, sin());
    }
    if (args_.is_neox) return;
    for (int64_t i = pairs_; i-- > 0;) {
      const float cosine = cos()[i], sine = sin()[i];
      cos()[2 * i] = cos()[2 * i + 1] = cosine;
      sin()[2 * i] = -sine;
      sin()[2 * i + 1] = sine;
    }
  }

 private:
  void Widen(const Tensor& table, int64_t position, float sign, float* target) const {
    const int64_t start = position * table.stride(0), stride = table.stride(1);
    if (table.dtype() == DataType::kFloat64) {
      const double* row = DataAs<double>(table) + start;
      for (int64_t i = 0; i < pairs_; ++i) target[i] = sign * ToFloat(row[i * stride]);
      return;
    }
    DispatchFloat(table.dtype(), [&](auto zero) {
      const auto* row = DataAs<decltype(zero)>(table) + start;
      ForEachVector(pairs_, [&](int64_t i, int count) {
        Store(target + i, sign * LoadStrided(row + i * stride, stride, count));
      });
    });
  }

  const RotateHeads::Args& args_;
  int64_t pairs_;
  int64_t capacity_;
  Scratch<float> floats_;
};

template <typename T>
void RotateHead(const T* source, int64_t source_stride, T* target, int64_t target_stride,
                int64_t pairs, bool is_neox, const float* cos, const float* sin) {
  const auto load = [=](int64_t i, int count) {
    return LoadStrided(source + i * source_stride, source_stride, count);
  };
  const auto store = [=](int64_t i, Vector v, int count) {
    StoreStrided(target + i * target_stride, target_stride, v, count);
  };
  if (is_neox) {
    ForEachVector(pairs, [=](int64_t i, int count) {
      const Vector x = load(i, count), y = load(pairs + i, count);
      const Vector cosine = Load(cos + i), sine = Load(sin + i);
      store(i, Fma(x, cosine, -(y * sine)), count);
      store(pairs + i, Fma(y, cosine, x * sine), count);
    });
  } else {
    ForEachVector(2 * pairs, [=](int64_t i, int count) {
      const Vector x = load(i, count);
      store(i, Fma(x, Load(cos + i), SwapLanes<1>(x) * Load(sin + i)), count);
    });
  }
}

template <typename T>
void RotateTokens(const RotateHeads::Args& args, int64_t begin, int64_t end) {
  struct Heads {
    RankedView<const T, 4> source;
    RankedView<T, 4> target;
    int64_t count;
  };
  const auto heads_of = [](const Tensor& source, const Tensor& target) {
    return Heads{RankedView<const T, 4>(source), RankedView<T, 4>(target), Dim(source, 2)};
  };
  const Heads sides[] = {heads_of(args.query, args.query_out), heads_of(args.key, args.key_out)};
  const IndexView<2> positions(args.positions);
  const int64_t steps = Dim(args.positions, 1), pairs = Dim(args.cos, 1);
  const Angles angles(args);
  for (int64_t token = begin; token < end; ++token) {
    const int64_t entry = token / steps, step = token % steps;
    angles.MoveTo(positions, entry, step);
    for (const auto& [source, target, count] : sides) {
      for (int64_t head = 0; head < count; ++head) {
        RotateHead(source.At(entry, step, head), source.strides[3], target.At(entry, step, head),
                   target.strides[3], pairs, args.is_neox, angles.cos(), angles.sin());
      }
    }
  }
}

bool RotateHeadsByToken(const Context& context, const RotateHeads::Args& args) {
  const IndexView<2> positions(args.positions);
  const int64_t entries = Dim(args.query, 0), steps = Dim(args.query, 1);
  for (int64_t row = 0; row < Dim(args.positions, 0); ++row) {
    for (int64_t step = 0; step < steps; ++step) {
      RequireIndex(args.positions_name, positions(row, step), Dim(args.cos, 0));
    }
  }
  if (args.norms) NormalizeHeads(context, *args.norms);
  const int64_t token_size = (Dim(args.query, 2) + Dim(args.key, 2)) * Dim(args.query, 3);
  if (token_size == 0) return true;
  ParallelFor(entries * steps, GrainFor(token_size), [&](int64_t begin, int64_t end) {
    DispatchFloat(args.query.dtype(),
                  [&](auto zero) { RotateTokens<decltype(zero)>(args, begin, end); });
  });
  return true;
}

INFINI_OPS_CPU_KERNEL(RotateHeads, RotateHeadsByToken, kAllRotations);

}  // namespace
}  // namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL
