// Any description of a tensor, however absurd, is checked without overflow or a hang.

#include <fuzzer/FuzzedDataProvider.h>

#include <vector>

#include "infini/ops.h"
#include "python/dlpack_view.h"

namespace infini::ops {
namespace {

Tensor AnyTensor(FuzzedDataProvider& input) {
  alignas(64) static char memory[256];
  const auto number = [&]() -> std::int64_t {
    return input.ConsumeBool() ? input.ConsumeIntegral<std::int64_t>()
                               : input.ConsumeIntegral<std::int8_t>();
  };
  DLTensor tensor{};
  tensor.data = input.ConsumeBool() ? nullptr : memory;
  tensor.byte_offset = input.ConsumeIntegral<std::uint8_t>();
  tensor.device = {static_cast<DLDeviceType>(input.ConsumeIntegralInRange(1, 18)),
                   input.ConsumeIntegralInRange(-1, 1)};
  tensor.dtype = {input.ConsumeIntegralInRange<std::uint8_t>(0, 17),
                  input.ConsumeIntegral<std::uint8_t>(), 1};
  tensor.ndim = input.ConsumeIntegralInRange(-1, 18);
  std::vector<std::int64_t> shape;
  std::vector<std::int64_t> strides;
  for (int dim = 0; dim < tensor.ndim; ++dim) {
    shape.push_back(number());
    strides.push_back(number());
  }
  tensor.shape = shape.data();
  tensor.strides = input.ConsumeBool() ? nullptr : strides.data();
  return python::ViewOf(tensor, false);
}

}  // namespace
}  // namespace infini::ops

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace infini::ops;
  FuzzedDataProvider input(data, size);
  try {
    const Tensor a = AnyTensor(input);
    const Tensor b = AnyTensor(input);
    Add::Make(a, a, b);  // Checks only, so the memory need not exist.
  } catch (const Error&) {
    return 0;
  }
  return 0;
}
