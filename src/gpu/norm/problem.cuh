#pragma once

// What `NormalizeRowsKernel` is told, and what it does to one vector of a row.

#include <type_traits>

#include "gpu/base/row_grid.cuh"
#include "gpu/base/vector.cuh"
#include "gpu/elementwise/activation.cuh"
#include "primitives/norm/normalize_rows.h"

namespace infini::ops::gpu::norm {

using Op = NormalizeRows;
using Form = Op::Form;

// A weight or a bias, which may be absent. It is "mixed" if its dtype is not `T`.
template <typename T>
struct Parameter {
  Parameter(const Tensor* tensor, DataType row_dtype) {
    if (tensor == nullptr) return;
    stride = tensor->stride(0);
    dtype = tensor->dtype();
    if (dtype == row_dtype) {
      data = DataAs<T>(*tensor);
    } else {
      mixed = tensor->data();
    }
  }

  template <int kSize>
  __device__ __forceinline__ const T* At(std::int64_t vector) const {
    return data + vector * (kSize == 1 ? stride : kSize);
  }

  template <int kSize>
  __device__ __forceinline__ Vector<T, kSize> LoadOr(const Vector<T, kSize>& neutral,
                                                     std::int64_t vector) const {
    return data != nullptr ? Vector<T, kSize>::Load(At<kSize>(vector)) : neutral;
  }

  // Whole vectors take only fp32.
  template <int kSize>
  __device__ __forceinline__ void LoadIfMixed(std::int64_t vector, float (&values)[kSize]) const {
    if (mixed == nullptr) return;
    if constexpr (kSize == 1) {
      values[0] = LoadFloat(mixed, dtype, vector * stride);
    } else {
      const float* const first = static_cast<const float*>(mixed) + vector * kSize;
#pragma unroll
      for (int i = 0; i < kSize; i += 4) {
        const auto four = Vector<float, 4>::Load(first + i);
#pragma unroll
        for (int j = 0; j < 4; ++j) values[i + j] = four[j];
      }
    }
  }

  const T* data = nullptr;
  const void* mixed = nullptr;  // In place of `data`.
  std::int64_t stride = 0;
  DataType dtype = DataType::kFloat32;
};

// With either, a thread has no registers left for a third vector. These forms also take
// mixed parameters in every kernel, which the others leave to the one without `kFits`.
INFINI_OPS_HOST_DEVICE constexpr bool HasGateOrMean(Form form) {
  return form == Form::kGated || form == Form::kCentered;
}

// With `kFits`, a row fits the registers and the grid covers the rows. A call of few rows is
// bound by latency, to which the code for the other cases would add much.
template <typename T, bool kFits>
struct Problem {
  using Index = std::conditional_t<kFits, std::uint32_t, std::int64_t>;

  T* data[4];  // By `Op::Operand`, as are the column strides.
  Parameter<T> weight;
  Index vectors;
  float inverse_width;
  float eps;
  float weight_addend;
  std::conditional_t<kFits, RowGrid<Op::kOperands>, Op::Space> rows;
  Parameter<T> bias;
  bool is_silu;  // Otherwise a gate is a sigmoid.
  // With a fold: the threads that it stands for, and the row that each row prefetches.
  unsigned group_size = 0;
  std::uint32_t rows_ahead = 0;
  std::int64_t elements_ahead = 0;
  float* scales = nullptr;
  Quantizer quantizer = {};
  std::int64_t column_strides[4] = {};
};

// An element `x` is normalized to `(x - pivot) * scale + shift`.
struct Statistics {
  float scale;
  float pivot = 0, shift = 0;
};

// Rounded to `T`.
template <typename T, int kSize>
__device__ __forceinline__ Vector<T, kSize> Add(Vector<T, kSize> a, const Vector<T, kSize>& b) {
#if defined(INFINI_OPS_PTX) && __CUDA_ARCH__ >= 900
  if constexpr (sizeof(T) == 2 && kSize == 8) {
    const auto add = [](unsigned x, unsigned y) {
      if constexpr (std::is_same_v<T, Half>) {
        asm("add.rn.f16x2 %0, %0, %1;" : "+r"(x) : "r"(y));
      } else {
        asm("add.rn.bf16x2 %0, %0, %1;" : "+r"(x) : "r"(y));
      }
      return x;
    };
    return {{add(a.word.x, b.word.x), add(a.word.y, b.word.y), add(a.word.z, b.word.z),
             add(a.word.w, b.word.w)}};
  }
#endif
  return Vector<T, kSize>::Generate([&](int i) { return ToFloat(a[i]) + ToFloat(b[i]); });
}

// Makes nvcc unpack `vector` again at its next use, where keeping its floats would spill.
template <typename T>
__device__ __forceinline__ void ForgetFloats([[maybe_unused]] Vector<T, 8>& vector) {
#ifdef INFINI_OPS_PTX
  // `blockIdx.z` is 0. ptxas would see through an empty `asm`.
  const auto hide = [](unsigned& word) {
    asm("xor.b32 %0, %0, %1;" : "+r"(word) : "r"(blockIdx.z));
  };
  hide(vector.word.x);
  hide(vector.word.y);
  hide(vector.word.z);
  hide(vector.word.w);
#endif
}

// `others` are the gates or the biases. `kIsPlain` promises that no parameter is mixed, and that
// nothing is added to the weight.
template <Form kForm, bool kIsPlain, typename T, int kSize, bool kFits>
__device__ __forceinline__ Vector<T, kSize> Normalize(const Problem<T, kFits>& problem,
                                                      const Statistics& row,
                                                      [[maybe_unused]] std::int64_t vector,
                                                      const Vector<T, kSize>& values,
                                                      const Vector<T, kSize>& weights,
                                                      const Vector<T, kSize>& others) {
  float x[kSize], weight[kSize], other[kSize];
  values.ToFloats(x);
  weights.ToFloats(weight);
  others.ToFloats(other);
  if constexpr (!kIsPlain && (!kFits || HasGateOrMean(kForm))) {
    problem.weight.LoadIfMixed(vector, weight);
    if constexpr (kForm == Form::kCentered) problem.bias.LoadIfMixed(vector, other);
  }
  return Vector<T, kSize>::Generate([&](int i) -> float {
    if constexpr (kForm == Form::kCentered) {
      return fmaf(fmaf(x[i] - row.pivot, row.scale, row.shift), weight[i], other[i]);
    } else if constexpr (kForm == Form::kGated) {
      const float gate = (problem.is_silu ? other[i] : 1.0F) * SigmoidFor<T>::Of(other[i]);
      return x[i] * row.scale * weight[i] * gate;
    } else {
      return x[i] * row.scale * (kIsPlain ? weight[i] : weight[i] + problem.weight_addend);
    }
  });
}

}  // namespace infini::ops::gpu::norm
