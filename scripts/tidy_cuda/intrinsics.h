// What Clang 14 lacks of CUDA 13, so that scripts/tidy.py can parse our kernels.

#pragma once

#define __noinline__

// It takes no `alignas` after this attribute, which no check needs.
#undef __shared__
#define __shared__

__device__ unsigned __clusterSizeInBlocks();
__device__ unsigned __clusterRelativeBlockRank();
__device__ dim3 __clusterIdx();
__device__ dim3 __clusterGridDimInClusters();
__device__ void* __cluster_map_shared_rank(const void* address, unsigned rank);

template <typename T>
__device__ T __reduce_add_sync(unsigned mask, T value);
template <typename T>
__device__ T __reduce_max_sync(unsigned mask, T value);
template <typename T>
__device__ T __reduce_min_sync(unsigned mask, T value);
__device__ unsigned __reduce_or_sync(unsigned mask, unsigned value);

template <typename T>
__device__ T __ldcg(const T* address);
