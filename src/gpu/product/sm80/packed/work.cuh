#pragma once

// What a block of a packed product works on.

#include <cstdint>

#include "gpu/base/launch.h"
#include "gpu/base/sm80/ptx.cuh"
#include "gpu/product/epilogue.cuh"
#include "gpu/product/group_guard.cuh"
#include "gpu/product/sm80/packed/plan.h"
#include "gpu/product/sm80/packed/visit_decoder.cuh"

namespace infini::ops::gpu::packed {

// What both kernels support, beside their dtype.
inline constexpr Features kPackedFeatures(kDecodedLayouts, kFusedActivation,
                                          Product::Feature::kRaggedGroups);

struct Problem {
  Product::Args args;
  Plan plan;
  GroupGuard guard;
  std::int64_t strip_bytes;
  std::int64_t trailer_offset;
  bool has_row_scales;   // In the trailer.
  bool has_aligned_out;  // Its rows are whole vectors of four.
};

inline Problem ProblemOf(const Context& context, const Product::Args& args, const Plan& plan) {
  const PackedFormat& format = args.b.format;
  const MatrixView& out = args.out;
  const bool has_aligned_out =
      out.column_stride == 1 &&
      (reinterpret_cast<uintptr_t>(out.data) / 2 | out.row_stride | args.OutColumns()) % 4 == 0;
  const bool has_row_scales =
      VisitTile(format.layout, [](auto tile) { return kHasRowScales<TypeOf<decltype(tile)>>; });
  return {args,
          plan,
          GroupGuard(context),
          format.StripBytes(),
          format.TrailerOffset(),
          has_row_scales,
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

// One panel times one tile of tokens.
class Work {
 public:
  // With ragged groups this reads their ends, so it must follow `WaitForPreviousKernel`.
  __device__ __forceinline__ Work(const Problem& problem, int index) : problem_(problem) {
    const Plan& plan = problem.plan;
    int panel = index;
    tokens.rows = problem.args.m;
    if (plan.token_tiles > 1 || problem.args.groups.is_ragged) {
      // A band of panels stays in L2 while all the tokens go by.
      constexpr int kBand = 32;
      const int first = index / plan.token_tiles / kBand * kBand;
      const int width = min(kBand, plan.panels - first), within = index - first * plan.token_tiles;
      panel = first + within % width;
      tokens = problem.args.groups.Tile(within / width, problem.args.m, plan.tokens);
    }
    first_column = (panel * plan.panel_strips + min(panel, plan.larger_panels)) * kTileRows;
    strips = plan.panel_strips + (panel < plan.larger_panels ? 1 : 0);
  }

  // The most strips of `out` that a panel makes.
  __device__ __forceinline__ int OutStrips() const {
    return problem_.args.epilogue.is_gated ? problem_.plan.strips / 2 : problem_.plan.strips;
  }

  __device__ __forceinline__ const char* Matrix() const {
    return problem_.args.b.At<const char>(tokens.group, 0, 0);
  }

  // The panel's first strip, and how far the ups of a gate lie from it.
  __device__ __forceinline__ const char* Strips() const {
    return Matrix() + kHeaderBytes + first_column / kTileRows * problem_.strip_bytes;
  }
  __device__ __forceinline__ std::int64_t UpBytes() const {
    return Columns() / kTileRows * problem_.strip_bytes;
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

  // The tag, and the scales of the panel's rows. A warp calls it.
  __device__ __forceinline__ void PrefetchEpilogue() const {
    if (Lane() == 0) Prefetch(Matrix());
    if (!problem_.has_row_scales || Lane() / 2 >= strips) return;
    const int up = problem_.args.epilogue.is_gated ? Lane() % 2 * Columns() : 0;
    Prefetch(RowScales() + first_column + Lane() / 2 * kTileRows + up);
  }

  RowTile tokens;
  int first_column;  // Of `out`.
  int strips;        // Of `out`.

 private:
  __device__ __forceinline__ int Columns() const {
    return static_cast<int>(problem_.args.OutColumns());
  }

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
