#pragma once

// What a block of a packed product works on.

#include <cstdint>

#include "gpu/base/launch.h"
#include "gpu/base/sm80/ptx.cuh"
#include "gpu/product/epilogue.cuh"
#include "gpu/product/group_guard.cuh"
#include "gpu/product/sm80/group_walk.cuh"
#include "gpu/product/sm80/packed/plan.h"
#include "gpu/product/sm80/packed/visit_decoder.cuh"

namespace infini::ops::gpu::packed {

// What both kernels support, beside their dtype.
inline constexpr Features kPackedFeatures(kDecodedLayouts, kGateActivations,
                                          Product::Feature::kInterleavedGate,
                                          Product::Feature::kFloat32Addend,
                                          Product::Feature::kRaggedGroups);

struct Problem {
  Product::Args args;
  Plan plan;
  GroupGuard guard;
  std::int64_t strip_bytes;
  std::int64_t trailer_offset;
  int divided_rows;
  bool has_halves;
  bool has_row_scales;   // In the trailer.
  bool has_aligned_out;  // Its rows are whole vectors of four.
};

inline Problem ProblemOf(const Context& context, const Product::Args& args, const Plan& plan) {
  const PackedFormat& format = args.b.format;
  const MatrixView& out = args.out;
  const bool has_aligned_out =
      out.column_stride == 1 &&
      (reinterpret_cast<uintptr_t>(out.data) / 2 | out.row_stride | args.OutColumns()) % 4 == 0;
  return {args,
          plan,
          GroupGuard(context),
          format.StripBytes(),
          format.TrailerOffset(),
          DividedRows(args),
          HasHalves(args),
          HasRowScales(format.layout),
          has_aligned_out};
}

// A warp's place in the block's grid of warps.
struct WarpPlace {
  __device__ __forceinline__ WarpPlace(const Plan& plan, int warp)
      : depth(plan.row_warps.Quotient(warp)), row(warp - depth * plan.row_warps.value) {}

  int depth;
  int row;
};

// The tiles of each strip that belong to one part of the sum.
struct Part {
  __device__ __forceinline__ Part(const Plan& plan, int index)
      : first_tile(index * plan.part_tiles),
        tiles(min(plan.part_tiles, plan.strip_tiles - first_tile)) {}

  int first_tile;
  int tiles;
};

// Which panel and which tile of tokens a work has.
struct WorkPlace {
  RowTile tokens;  // There are none past the last work.
  int panel;
};

__device__ __forceinline__ WorkPlace PlaceInOneGroup(const Problem& problem, int index) {
  const Plan& plan = problem.plan;
  WorkPlace place{{0, 0, problem.args.m}, index};
  if (plan.token_tiles > 1) {
    // A band of panels stays in L2 while all the tokens go by.
    constexpr int kBand = 32;
    const int first = index / plan.token_tiles / kBand * kBand;
    const int width = min(kBand, plan.panels - first), within = index - first * plan.token_tiles;
    place.panel = first + within % width;
    place.tokens.first_row = within / width * plan.tokens;
    place.tokens.rows = min(problem.args.m - place.tokens.first_row, std::int64_t{plan.tokens});
  }
  return place;
}

// A whole warp calls it. With ragged groups it reads their ends, so unless it serves only to
// prefetch, it must follow `WaitForPreviousKernel`.
__device__ __forceinline__ WorkPlace PlaceOf(const Problem& problem, int index) {
  const Product::Args& args = problem.args;
  if (!args.groups.is_ragged) return PlaceInOneGroup(problem, index);
  const Plan& plan = problem.plan;
  const int shift = __ffs(plan.tokens) - 1, tile = index / plan.panels;
  const GroupItem item =
      GroupWalk(args).Find(tile, [&](int rows) { return (rows + plan.tokens - 1) >> shift; });
  const int above = item.index << shift,
            rows = item.rows == 0 ? 0 : min(item.rows - above, plan.tokens);
  return {{item.group, item.first_row + above, rows, item.group == args.groups.count},
          index - tile * plan.panels};
}

// One panel times one tile of tokens.
class Work {
 public:
  __device__ __forceinline__ Work(const Problem& problem, const WorkPlace& place)
      : tokens(place.tokens), problem_(problem) {
    const Plan& plan = problem.plan;
    const int panel = place.panel;
    first_column = (panel * plan.panel_strips + min(panel, plan.larger_panels)) * kTileRows;
    strips = plan.panel_strips + (panel < plan.larger_panels ? 1 : 0);
  }

  // The most that `strips` can be.
  __device__ __forceinline__ int OutStrips() const {
    return problem_.has_halves ? problem_.plan.strips / 2 : problem_.plan.strips;
  }

  __device__ __forceinline__ const char* Matrix() const {
    return problem_.args.b.At<const char>(tokens.group, 0, 0);
  }

  // The panel's first strip, and how far the ups of a gate lie from it.
  __device__ __forceinline__ const char* Strips() const {
    return Matrix() + kHeaderBytes + first_column / kTileRows * problem_.strip_bytes;
  }
  __device__ __forceinline__ std::int64_t UpBytes() const {
    return problem_.divided_rows / kTileRows * problem_.strip_bytes;
  }

  // Past the panel's end it is the last strip again.
  __device__ __forceinline__ const char* Strip(int index) const {
    const bool is_up = index >= OutStrips();
    return Strips() + (is_up ? UpBytes() : 0) +
           min(is_up ? index - OutStrips() : index, strips - 1) * problem_.strip_bytes;
  }

  __device__ __forceinline__ const float* RowScales() const {
    return reinterpret_cast<const float*>(Matrix() + problem_.trailer_offset);
  }

  // The tag, and the scales and biases of the panel's rows. A warp calls it.
  __device__ __forceinline__ void PrefetchEpilogue() const {
    if (Lane() == 0) Prefetch(Matrix());
    if (Lane() / 2 >= strips) return;
    const int up = problem_.has_halves ? Lane() % 2 * problem_.divided_rows : 0;
    const int row = first_column + Lane() / 2 * kTileRows + up;
    if (problem_.has_row_scales) Prefetch(RowScales() + row);
    const Epilogue& epilogue = problem_.args.epilogue;
    if (epilogue.addend.data == nullptr) return;
    Prefetch(static_cast<const char*>(epilogue.addend.data) +
             epilogue.addend.Offset(tokens.group, 0, row) * (epilogue.has_float32_addend ? 4 : 2));
  }

  RowTile tokens;
  int first_column;  // These two count within `DividedRows`.
  int strips;

 private:
  const Problem& problem_;
};

// The same pointer to shared memory, which the compiler must now keep in a register. It would
// otherwise work the address out again in each step.
template <typename T>
__device__ __forceinline__ T* Kept(T* shared) {
  return static_cast<T*>(
      __cvta_shared_to_generic(__shfl_sync(kAllLanes, SharedAddress(shared), 0)));
}

// The ring, aligned as the swizzle needs.
__device__ __forceinline__ char* RingMemory() {
  char* const memory = DynamicSharedMemory<char>();
  return memory + (-SharedAddress(memory) & (kStageAlignment - 1));
}

}  // namespace infini::ops::gpu::packed
