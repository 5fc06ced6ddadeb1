// What an engine brings to the library: memory, a stream, and its own tensor type.
#pragma once

#include <infini/ops.h>

#include <cstring>
#include <memory>
#include <new>
#include <stdexcept>
#include <vector>

#ifdef EXAMPLE_ON_GPU
#include <cuda_runtime.h>
#endif

namespace engine {

using infini::ops::DataType;
using infini::ops::Device;
using infini::ops::Tensor;
using Owner = std::shared_ptr<void>;

#ifdef EXAMPLE_ON_GPU

inline constexpr Device kDevice(Device::Type::kNvidia);

inline void Check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

inline Owner NewStream() {
  cudaStream_t stream = nullptr;
  Check(cudaStreamCreate(&stream));
  return {stream, cudaStreamDestroy};
}

inline Owner Allocate(std::size_t bytes) {
  void* memory = nullptr;
  Check(cudaMalloc(&memory, bytes));
  return {memory, cudaFree};
}

inline void CopyBytes(void* to, const void* from, std::size_t bytes) {
  Check(cudaMemcpy(to, from, bytes, cudaMemcpyDefault));
}

#else

inline constexpr Device kDevice(Device::Type::kCpu);

// CPU calls return when they are done, so there is no stream.
inline Owner NewStream() { return nullptr; }
inline Owner Allocate(std::size_t bytes) {
  return {::operator new(bytes), [](void* memory) { ::operator delete(memory); }};
}
inline void CopyBytes(void* to, const void* from, std::size_t bytes) {
  std::memcpy(to, from, bytes);
}

#endif

// Any type with these five accessors can be passed to an operator. With `Empty` as well, some
// operators can return it.
class Array {
 public:
  static Array Empty(const Tensor::Shape& shape, DataType dtype = DataType::kFloat32,
                     Device device = kDevice) {
    return Array(Tensor(nullptr, shape, dtype, device));
  }

  template <typename T>
  static Array From(const std::vector<T>& values, const Tensor::Shape& shape, DataType dtype) {
    Array array = Empty(shape, dtype);
    CopyBytes(array.data(), values.data(), values.size() * sizeof(T));
    return array;
  }

  std::vector<float> ToFloats() const {
    std::vector<float> values(layout_.numel());
    CopyBytes(values.data(), data(), values.size() * sizeof(float));
    return values;
  }

  void* data() const { return memory_.get(); }
  const Tensor::Shape& shape() const { return layout_.shape(); }
  const Tensor::Strides& strides() const { return layout_.strides(); }
  DataType dtype() const { return layout_.dtype(); }
  Device device() const { return layout_.device(); }

 private:
  explicit Array(const Tensor& layout)
      : layout_(layout), memory_(Allocate(layout.numel() * layout.element_size())) {}

  Tensor layout_;
  Owner memory_;
};

}  // namespace engine
