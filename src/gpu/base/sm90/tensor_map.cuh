#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>
#include <cuda_runtime.h>

#include <cstdint>

namespace infini::ops::gpu {

// The width of a box, over which TMA and `wgmma` swizzle it. The pattern repeats every 8 rows.
inline constexpr int kSwizzleBytes = 128;
inline constexpr int kSwizzleAlignment = 8 * kSwizzleBytes;
template <typename T>
inline constexpr int kSwizzleColumns = kSwizzleBytes / sizeof(T);

struct TensorMapAxis {
  int64_t size;
  int64_t stride;  // In elements.
  int box;         // The extent of one copy, at most 256.
};

// The driver's encoder, found through the runtime so that nothing links libcuda.
inline PFN_cuTensorMapEncodeTiled_v12000 TensorMapEncoder() {
  static void* const encoder = [] {
    void* found = nullptr;
#if CUDART_VERSION >= 12050
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &found, 12000, cudaEnableDefault);
#else
    cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &found, cudaEnableDefault);
#endif
    return found;
  }();
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(encoder);
}

// Describes to TMA a tensor of 8- or 16-bit elements: `columns` contiguous ones, then the `outer`
// axes, innermost first. Boxes are `kSwizzleBytes` or half of that wide, and swizzled over their
// width. Returns false where TMA cannot address the tensor: empty, not aligned to 16 bytes,
// reversed or too big.
template <typename T, int kOuter>
bool EncodeTensorMap(CUtensorMap& map, const void* data, int64_t columns,
                     const TensorMapAxis (&outer)[kOuter], int box_columns = kSwizzleColumns<T>) {
  static_assert(sizeof(T) <= 2);
  constexpr auto kType =
      sizeof(T) == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16;
  constexpr int64_t kMaxSize = INT32_MAX;  // Coordinates are signed 32-bit.
  constexpr int64_t kMaxStrideBytes = (int64_t{1} << 40) - 1;
  if (columns < 1 || columns > kMaxSize || reinterpret_cast<uintptr_t>(data) % 16 != 0) {
    return false;
  }
  cuuint64_t sizes[kOuter + 1] = {static_cast<cuuint64_t>(columns)};
  cuuint64_t strides_bytes[kOuter];
  cuuint32_t box[kOuter + 1] = {static_cast<cuuint32_t>(box_columns)};
  cuuint32_t steps[kOuter + 1] = {1};
  for (int i = 0; i < kOuter; ++i) {
    const int64_t stride_bytes = outer[i].size == 1 ? 16 : int64_t{sizeof(T)} * outer[i].stride;
    if (outer[i].size < 1 || outer[i].size > kMaxSize || stride_bytes <= 0 ||
        stride_bytes > kMaxStrideBytes || stride_bytes % 16 != 0) {
      return false;
    }
    sizes[i + 1] = outer[i].size;
    strides_bytes[i] = stride_bytes;
    box[i + 1] = outer[i].box;
    steps[i + 1] = 1;
  }
  // Along a long row the next box will want the next line, and fetching both is 2% faster.
  const auto promotion = columns > 4 * kSwizzleColumns<T> ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B
                                                          : CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
  const auto encode = TensorMapEncoder();
  return encode != nullptr && encode(&map, kType, kOuter + 1, const_cast<void*>(data), sizes,
                                     strides_bytes, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                                     box_columns == kSwizzleColumns<T> ? CU_TENSOR_MAP_SWIZZLE_128B
                                                                       : CU_TENSOR_MAP_SWIZZLE_64B,
                                     promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

}  // namespace infini::ops::gpu
