// A thread owns a row. It sums the masses chunk by chunk, and then walks the chunk of the draw.

#include "primitives/sampling/verify_drafts.h"

#include <algorithm>

#include "cpu/base/kernel.h"
#include "cpu/base/parallel.h"
#include "cpu/base/simd.h"

namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL {
namespace {

using Weights = VerifyDrafts::Weights;

constexpr int kHalfBits = VerifyDrafts::kMostMassBits / 2;
constexpr std::int64_t kChunkSize = 256;  // So many halves fit 32 bits.

// The sum of `Weights::MassOf`, with each mass in two halves.
std::uint64_t MassOfChunk(const Weights weights, std::int64_t first, std::int64_t count) {
  constexpr float kHalf = 1 << kHalfBits;
  const float high_unit = weights.unit / kHalf;
  BitVector highs{}, lows{};
  ForEachVector(count, [&](std::int64_t i, int lanes) {
    const std::int64_t id = first + i;
    Vector weight =
        LoadStrided(weights.target + id * weights.target_stride, weights.target_stride, lanes);
    if (weights.draft != nullptr) {
      const float* const draft = weights.draft + id * weights.draft_stride;
      weight -= Max(LoadStrided(draft, weights.draft_stride, lanes), Vector{});
    } else {
      const IntVector is_certain = LaneIndex() == static_cast<int>(weights.certain_token - id);
      weight -= Select(is_certain, Broadcast(1), Vector{});
    }
    const Vector scaled = Min(Max(weight, Vector{}), Broadcast(1)) * high_unit;
    const IntVector high = __builtin_convertvector(scaled, IntVector);
    const Vector rest = (scaled - __builtin_convertvector(high, Vector)) * kHalf;
    const IntVector low = __builtin_convertvector(rest, IntVector);
    highs += BitCast<BitVector>(high);
    lows += BitCast<BitVector>(low - (__builtin_convertvector(low, Vector) < rest));
  });
  std::uint32_t high = 0, low = 0;
  for (int lane = 0; lane < kLanes; ++lane) {
    high += highs[lane];
    low += lows[lane];
  }
  return (std::uint64_t{high} << kHalfBits) + low;
}

// `kNone` if no token has any weight.
std::int64_t DrawFrom(const Weights& weights, const VerifyDrafts::Args& args, std::int64_t row,
                      std::int64_t place) {
  const std::int64_t chunks = CeilDiv(args.vocabulary, kChunkSize);
  const Scratch<std::uint64_t> masses(chunks);
  std::uint64_t total = 0;
  for (std::int64_t chunk = 0; chunk < chunks; ++chunk) {
    const std::int64_t first = chunk * kChunkSize;
    masses[chunk] = MassOfChunk(weights, first, std::min(args.vocabulary - first, kChunkSize));
    total += masses[chunk];
  }
  if (total == 0) return sampling::kNone;
  std::uint64_t goal = args.Draw(row, place, total);
  std::int64_t chunk = 0;
  while (masses[chunk] < goal) goal -= masses[chunk++];
  std::int64_t token = chunk * kChunkSize;
  while (token + 1 < args.vocabulary && weights.MassOf(token) < goal)
    goal -= weights.MassOf(token++);
  return token;
}

void VerifyRow(const VerifyDrafts::Args& args, std::int64_t row) {
  std::int64_t kept = 0;
  while (kept < args.drafts && args.Keeps(row, kept)) ++kept;
  const Weights weights = args.WeightsAt(row, kept);
  std::int64_t drawn = DrawFrom(weights, args, row, kept);
  if (drawn == sampling::kNone) drawn = DrawFrom(weights.TargetAlone(), args, row, kept);
  if (drawn == sampling::kNone) drawn = 0;
  for (std::int64_t place = 0; place <= args.drafts; ++place) args.Store(row, place, kept, drawn);
}

bool VerifyRows(const Context& /*context*/, const VerifyDrafts::Args& args) {
  for (std::int64_t row = 0; row < args.batch; ++row) {
    for (std::int64_t place = 0; place < args.drafts; ++place) {
      const std::int64_t id = args.draft_ids(row, place);
      if (id != sampling::kNone) RequireIndex("draft_token_ids", id, args.vocabulary);
    }
  }
  ParallelFor(args.batch, GrainFor(args.vocabulary + kChunkSize),
              [&](std::int64_t begin, std::int64_t end) {
                for (std::int64_t row = begin; row < end; ++row) VerifyRow(args, row);
              });
  return true;
}

INFINI_OPS_CPU_KERNEL(VerifyDrafts, VerifyRows, kVerifying);

}  // namespace
}  // namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL
