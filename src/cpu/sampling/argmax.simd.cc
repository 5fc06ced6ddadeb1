// Rows are cut into pieces, which threads search on their own.

#include "cpu/base/kernel.h"
#include "cpu/base/parallel.h"
#include "cpu/base/simd.h"
#include "primitives/sampling/first_maximum.h"

namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL {
namespace {

using Candidate = FirstMaximum::Candidate;

constexpr std::int64_t kPieceSize = 1 << 16;

// Finds the largest value first and its place second, so that the long loop carries no indices.
template <typename T>
Candidate SearchVectors(const T* row, std::int64_t stride, std::int64_t begin, std::int64_t end) {
  constexpr std::int64_t kChunkSize = 32 * kLanes;
  const auto load = [=](std::int64_t i, int count) {
    return KeepFirst(LoadStrided(row + i * stride, stride, count), count, -kInfinity);
  };
  float best = -kInfinity;
  std::int64_t best_chunk = begin;
  for (std::int64_t chunk = begin; chunk < end; chunk += kChunkSize) {
    Vector maximum = Broadcast(-kInfinity);
    IntVector nan{};
    ForEachVector(end - chunk < kChunkSize ? end - chunk : kChunkSize,
                  [&](std::int64_t i, int count) {
                    const Vector x = load(chunk + i, count);
                    maximum = Max(x, maximum);
                    nan |= IsNan(x);
                  });
    if (Any(nan)) {
      best = __builtin_nanf("");
      best_chunk = chunk;
      break;
    }
    if (ReduceMax(maximum) > best) {
      best = ReduceMax(maximum);
      best_chunk = chunk;
    }
  }
  for (std::int64_t i = best_chunk; i < end; i += kLanes) {
    const Vector x = load(i, end - i < kLanes ? static_cast<int>(end - i) : kLanes);
    const std::uint32_t lanes = LaneMask((x == best) | IsNan(x));
    if (lanes != 0) return {FirstMaximum::Rank(best), i + __builtin_ctz(lanes)};
  }
  return {FirstMaximum::Rank(best), begin};  // Only if someone changed the row under us.
}

template <typename T>
Candidate Search(const T* row, const StridedSpace<1>& columns, std::int64_t begin,
                 std::int64_t end) {
  if constexpr (!std::is_integral_v<T> && !std::is_same_v<T, double>) {
    if (columns.rank == 1) return SearchVectors(row, columns.outermost.strides[0], begin, end);
  }
  Candidate best;
  for (std::int64_t i = begin; i < end; ++i) {
    best = best.Or({FirstMaximum::Rank(row[columns[i][0]]), i});
  }
  return best;
}

template <typename T>
void SearchRows(const FirstMaximum::Args& args) {
  const auto* input = static_cast<const T*>(args.input);
  const std::int64_t width = args.columns.count;
  const std::int64_t pieces = CeilDiv(width, kPieceSize);
  if (pieces == 1) {
    ParallelFor(args.rows.count, GrainFor(width), [&](std::int64_t begin, std::int64_t end) {
      for (std::int64_t row = begin; row < end; ++row) {
        const Offsets<2> offsets = args.rows[row];
        args.Store(offsets[1], Search(input + offsets[0], args.columns, 0, width).index);
      }
    });
    return;
  }

  const Scratch<Candidate> found(args.rows.count * pieces);
  ParallelFor(args.rows.count * pieces, GrainFor(kPieceSize),
              [&](std::int64_t begin, std::int64_t end) {
                for (std::int64_t i = begin; i < end; ++i) {
                  const std::int64_t start = i % pieces * kPieceSize;
                  found[i] = Search(input + args.rows[i / pieces][0], args.columns, start,
                                    width - start < kPieceSize ? width : start + kPieceSize);
                }
              });
  for (std::int64_t row = 0; row < args.rows.count; ++row) {
    Candidate best;
    for (std::int64_t piece = 0; piece < pieces; ++piece)
      best = best.Or(found[row * pieces + piece]);
    args.Store(args.rows[row][1], best.index);
  }
}

bool Argmax(const Context& /*context*/, const FirstMaximum::Args& args) {
  FirstMaximum::DispatchReal(args.dtype, [&](auto x) { SearchRows<decltype(x)>(args); });
  return true;
}

INFINI_OPS_CPU_KERNEL(FirstMaximum, Argmax, FirstMaximum::kRealTypes);

}  // namespace
}  // namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL
