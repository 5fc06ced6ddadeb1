#pragma once

// Hopper's barriers, copy engine and clusters, one instruction to a function.

#include <cuda.h>

#include <cstdint>

#include "gpu/base/sm80/ptx.cuh"

namespace infini::ops::gpu {

// Tells the compiler that `value` is the same across the warp. What derives from it then stays in
// uniform registers, and a branch on it does not serialize `wgmma`.
__device__ __forceinline__ int Uniform(int value) { return __shfl_sync(0xffffffff, value, 0); }

// The warp's index in a one-dimensional block.
__device__ __forceinline__ int UniformWarpIndex() { return Uniform(threadIdx.x / 32); }

// True in one lane of a converged warp.
__device__ __forceinline__ bool ElectOne() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected != 0;
}

template <int kRegisters>
__device__ __forceinline__ void SetMaxNRegInc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void SetMaxNRegDec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Waits until `threads` have reached named barrier `id`, 1 to 15 (0 is `__syncthreads`).
__device__ __forceinline__ void BarSync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

__device__ __forceinline__ void BarArrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Orders ordinary accesses to shared memory with those of TMA and `wgmma`.
__device__ __forceinline__ void FenceProxyAsync() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Publishes `Mbarrier::Init` to the cluster; a block or cluster barrier must follow.
__device__ __forceinline__ void FenceMbarrierInit() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

__device__ __forceinline__ uint32_t ClusterRank() {
  uint32_t rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

__device__ __forceinline__ uint32_t ClusterIndex() {
  uint32_t index;
  asm("mov.u32 %0, %%clusterid.x;" : "=r"(index));
  return index;
}

__device__ __forceinline__ uint32_t ClusterCount() {
  uint32_t count;
  asm("mov.u32 %0, %%nclusterid.x;" : "=r"(count));
  return count;
}

// A barrier among all threads of the cluster. It orders no access to memory except
// `FenceMbarrierInit`.
__device__ __forceinline__ void ClusterSyncRelaxed() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// The address of this block's `shared` in block `rank` of the cluster.
__device__ __forceinline__ uint32_t MapToBlock(uint32_t shared, uint32_t rank) {
  uint32_t mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(shared), "r"(rank));
  return mapped;
}

// A barrier in shared memory. A phase ends when its arrivals and expected bytes have all come.
class Mbarrier {
 public:
  __device__ __forceinline__ void Init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals)
                 : "memory");
  }

  __device__ __forceinline__ void Arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  // Arrives at this barrier's twin in block `rank` of the cluster.
  __device__ __forceinline__ void ArriveInBlock(uint32_t rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(MapToBlock(address(), rank))
                 : "memory");
  }

  // Arrives once the `cp.async` copies that this thread has started are complete.
  __device__ __forceinline__ void ArriveAfterCpAsync() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address())
                 : "memory");
  }

  __device__ __forceinline__ void ArriveExpectTx(uint32_t bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  // Waits for the end of the phase of this parity. On a fresh barrier parity 1 passes at once.
  __device__ __forceinline__ void Wait(uint32_t parity) {
    asm volatile(
        "{ .reg .pred done;\n"
        "retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra retry; }" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

  // Whether `Wait` would pass at once. If so, it orders memory as that does.
  __device__ __forceinline__ bool Test(uint32_t parity) {
    uint32_t done;
    asm volatile(
        "{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2;\n"
        "selp.u32 %0, 1, 0, p; }"
        : "=r"(done)
        : "r"(address()), "r"(parity)
        : "memory");
    return done != 0;
  }

  __device__ __forceinline__ uint32_t address() const { return SharedAddress(&state_); }

 private:
  uint64_t state_;
};

// Writes `value` to the twin of `word` in block `rank`, counting its bytes on that block's `full`.
__device__ __forceinline__ void StAsync(uint32_t& word, uint32_t value, Mbarrier& full,
                                        uint32_t rank) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.u32 [%0], %1, [%2];" ::"r"(
                   MapToBlock(SharedAddress(&word), rank)),
               "r"(value), "r"(MapToBlock(full.address(), rank))
               : "memory");
}

__device__ __forceinline__ void PrefetchTensorMap(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Copies the box at the coordinates (innermost first) to `shared`, counting its bytes on `full`.
// What lies outside the tensor arrives as zeros.
__device__ __forceinline__ void TmaLoad(uint32_t shared, const CUtensorMap& map, Mbarrier& full,
                                        int x, int y, int z, int w) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6}], [%2];" ::"r"(shared),
      "l"(&map), "r"(full.address()), "r"(x), "r"(y), "r"(z), "r"(w)
      : "memory");
}

// How long L2 keeps what a copy reads, encoded as `createpolicy` does.
enum class CachePolicy : uint64_t {
  kEvictNormal = 0x1000000000000000,
  kEvictFirst = 0x12f0000000000000,
};

__device__ __forceinline__ void TmaLoad(uint32_t shared, const CUtensorMap& map, Mbarrier& full,
                                        int x, int y, int z, CachePolicy policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%3, %4, %5}], [%2], %6;" ::"r"(shared),
      "l"(&map), "r"(full.address()), "r"(x), "r"(y), "r"(z), "l"(static_cast<uint64_t>(policy))
      : "memory");
}

__device__ __forceinline__ void TmaLoad(uint32_t shared, const CUtensorMap& map, Mbarrier& full,
                                        int x, int y, int z, int w, CachePolicy policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%3, %4, %5, %6}], [%2], %7;" ::"r"(shared),
      "l"(&map), "r"(full.address()), "r"(x), "r"(y), "r"(z), "r"(w),
      "l"(static_cast<uint64_t>(policy))
      : "memory");
}

// Starts bringing the box at the coordinates into L2.
__device__ __forceinline__ void TmaPrefetch(const CUtensorMap& map, int x, int y, int z) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map), "r"(x),
               "r"(y), "r"(z)
               : "memory");
}

// As `TmaLoad` in five dimensions, with the second and third coordinates 0.
__device__ __forceinline__ void TmaLoad5d(uint32_t shared, const CUtensorMap& map, Mbarrier& full,
                                          int x, int w, int v, CachePolicy policy) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%3, %7, %7, %4, %5}], [%2], %6;" ::"r"(shared),
      "l"(&map), "r"(full.address()), "r"(x), "r"(w), "r"(v), "l"(static_cast<uint64_t>(policy)),
      "r"(0)
      : "memory");
}

// As `TmaLoad`, to the same address and barrier in each block whose bit is set in `blocks`.
__device__ __forceinline__ void TmaLoadMulticast(uint32_t shared, const CUtensorMap& map,
                                                 Mbarrier& full, uint16_t blocks, int x, int y,
                                                 int z, int w) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%3, %4, %5, %6}], [%2], %7;" ::"r"(shared),
      "l"(&map), "r"(full.address()), "r"(x), "r"(y), "r"(z), "r"(w), "h"(blocks)
      : "memory");
}

__device__ __forceinline__ void TmaLoadMulticast(uint32_t shared, const CUtensorMap& map,
                                                 Mbarrier& full, uint16_t blocks, int x, int y,
                                                 int z, CachePolicy policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster.L2::cache_hint [%0], [%1, {%3, %4, %5}], [%2], %6, %7;" ::"r"(shared),
      "l"(&map), "r"(full.address()), "r"(x), "r"(y), "r"(z), "h"(blocks),
      "l"(static_cast<uint64_t>(policy))
      : "memory");
}

__device__ __forceinline__ void TmaLoadMulticast(uint32_t shared, const CUtensorMap& map,
                                                 Mbarrier& full, uint16_t blocks, int x, int y,
                                                 int z, int w, CachePolicy policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster.L2::cache_hint [%0], [%1, {%3, %4, %5, %6}], [%2], %7, %8;"
      :
      : "r"(shared), "l"(&map), "r"(full.address()), "r"(x), "r"(y), "r"(z), "r"(w), "h"(blocks),
        "l"(static_cast<uint64_t>(policy))
      : "memory");
}

// Copies `shared` to the box at the coordinates, leaving out what lies outside the tensor.
__device__ __forceinline__ void TmaStore(const CUtensorMap& map, uint32_t shared, int x, int y,
                                         int z) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%2, %3, %4}], [%1];" ::"l"(&map),
      "r"(shared), "r"(x), "r"(y), "r"(z)
      : "memory");
}

__device__ __forceinline__ void TmaStoreCommit() {
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Waits until at most `kPending` of this thread's committed stores still read shared memory.
template <int kPending>
__device__ __forceinline__ void TmaStoreWaitRead() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

// The inverse of `LdMatrix`.
__device__ __forceinline__ void StMatrix(uint32_t row, const uint32_t (&matrices)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(matrices[0]), "r"(matrices[1]), "r"(matrices[2]), "r"(matrices[3])
               : "memory");
}

}  // namespace infini::ops::gpu
