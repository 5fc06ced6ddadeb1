#pragma once

// A team is the blocks that work on one row, and that can read each other's shared memory. Here it
// is always a single block; Hopper has clusters. Grids and blocks are one-dimensional.

#include "gpu/launch.h"

namespace infini::ops::gpu {

struct SoloTeam {
  static constexpr int kMaxSize = 1;

  __device__ static int Size() { return 1; }
  __device__ static int Rank() { return 0; }
  __device__ static int Index() { return blockIdx.x; }
  __device__ static int Count() { return gridDim.x; }

  // A barrier that orders the team's accesses to shared memory.
  __device__ static void Sync() { __syncthreads(); }

  // A barrier in two halves, which publishes nothing: it tells that blocks run, or are done
  // reading.
  __device__ static void Arrive() {}
  __device__ static void Wait() { __syncthreads(); }

  // The twin of the shared variable `own` in the block of this rank.
  template <typename T>
  __device__ static T& In(int /*rank*/, T& own) {
    return own;
  }
};

}  // namespace infini::ops::gpu
