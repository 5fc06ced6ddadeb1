#include "primitives/elementwise/elementwise.h"

#include <vector>

#include "composed/layout.h"
#include "composed/vendor.h"
#include "core/views.h"
#include "infini/ops/copy.h"
#include "primitives/elementwise/any_element.h"
#include "primitives/elementwise/operators.h"

namespace infini::ops::composed {
namespace {

bool ComposedMap(const Context& context, const MapElements::Args& args) {
  using Function = MapElements::Function;
  const Tensor& out = args.out;
  if (!AreAddressable({&args.input, &args.other, &out})) return false;
  Call call(context);
  // A sum or a product of two values rounds once in any dtype; the rest needs fp32.
  const bool is_binary = args.function == Function::kAdd || args.function == Function::kMul;
  const DataType dtype = is_binary && args.alpha.real == 1 ? out.dtype() : DataType::kFloat32;
  const auto operand = [&](const Tensor& tensor) {
    return Flat(Dense(call, BroadcastTo(tensor, out.shape()).value_or(tensor), dtype));
  };
  const Tensor input = operand(args.input);
  const Tensor result = call.Empty(out.shape(), dtype);
  switch (args.function) {
    case Function::kAdd:
      vendor::Add(call, input, operand(args.other), static_cast<float>(args.alpha.real),
                  Flat(result));
      break;
    case Function::kMul:
      vendor::Multiply(call, input, operand(args.other), Flat(result));
      break;
    case Function::kActivate:
      vendor::Activate(call, args.gate.activation, input, Flat(result));
      break;
    case Function::kGate: {
      const Tensor activated = call.Empty(input.shape(), dtype);
      vendor::Activate(call, args.gate.activation, input, activated);
      vendor::Multiply(call, activated, operand(args.other), Flat(result));
      break;
    }
  }
  Assign(call, result, out);
  return true;
}

bool ComposedConvert(const Context& context, const ConvertElements::Args& args) {
  if (!AreAddressable({&args.input, &args.out}) ||
      !CanConvert(args.input.dtype(), args.out.dtype())) {
    return false;
  }
  Call call(context);
  Assign(call, args.input, args.out);
  return true;
}

bool ComposedFill(const Context& context, const FillElements::Args& args) {
  if (!AreAddressable({&args.out})) return false;
  Call call(context);
  Assign(call, Constant(call, args.value, args.out.dtype(), {}), args.out);
  return true;
}

// `copy` between the CPU and the device, which always waits. The CPU's kernels do the strides on
// its side.
bool ComposedTransfer(const Context& context, const Copy::Args& args) {
  const auto& [src, non_blocking, out] = args;
  if (src.device() == out.device()) return false;
  const bool uploads = out.device() == context.device;
  if (!AreAddressable({&src, &out}) || (uploads && !CanConvert(src.dtype(), out.dtype()))) {
    return false;
  }
  Call call(context);
  if (!uploads) {
    std::vector<char> bytes = Downloaded(call, src);
    Copy::Call(Tensor(bytes.data(), src.shape(), src.dtype()), false, out);
    return true;
  }
  std::vector<char> bytes(src.numel() * src.element_size());
  Copy::Call(src, false, Tensor(bytes.data(), src.shape(), src.dtype()));
  Assign(call, Uploaded(call, bytes.data(), src.shape(), src.dtype()), out);
  return true;
}

INFINI_OPS_COMPOSED_KERNEL(MapElements, ComposedMap,
                           Features(kFloats, kAddAndMul, MapElements::Function::kActivate,
                                    MapElements::Function::kGate, vendor::kActivations));
INFINI_OPS_COMPOSED_KERNEL(ConvertElements, ComposedConvert, kElementTypes);
INFINI_OPS_COMPOSED_KERNEL(FillElements, ComposedFill, kElementTypes);
INFINI_OPS_COMPOSED_KERNEL(Copy, ComposedTransfer, kElementTypes);

}  // namespace
}  // namespace infini::ops::composed
