// composed/vendor.h in CNNL 2.0, the operator library of Cambricon's Neuware.

#include <cnnl.h>

#include <cstdint>
#include <map>
#include <optional>

#include "composed/vendor.h"
#include "core/views.h"

namespace infini::ops::composed::vendor {
namespace {

void CheckCnnl(cnnlStatus_t status, const char* action) {
  if (status == CNNL_STATUS_SUCCESS) return;
  Fail(Error::Kind::kBackend, action, " failed: ", cnnlGetErrorString(status));
}

#define INFINI_OPS_CNNL(function, ...) CheckCnnl(function(__VA_ARGS__), #function)

// One for each thread and device, as a handle holds its queue. Never destroyed: the runtime may be
// gone by then.
cnnlHandle_t HandleOf(const Call& call) {
  thread_local std::map<int, cnnlHandle_t> handles;
  cnnlHandle_t& handle = handles[call.device().index()];
  if (handle == nullptr) INFINI_OPS_CNNL(cnnlCreate, &handle);
  INFINI_OPS_CNNL(cnnlSetQueue, handle, call.stream());
  return handle;
}

template <typename Descriptor>
Descriptor CreatedBy(cnnlStatus_t (*)(Descriptor*));

template <auto kCreate, auto kDestroy>
class Owned {
 public:
  using Descriptor = decltype(CreatedBy(kCreate));

  Owned() { CheckCnnl(kCreate(&descriptor_), "creating a descriptor"); }
  ~Owned() { kDestroy(descriptor_); }
  Owned(const Owned&) = delete;
  Owned& operator=(const Owned&) = delete;

  operator Descriptor() const { return descriptor_; }

 private:
  Descriptor descriptor_ = nullptr;
};

cnnlDataType_t CnnlTypeOf(DataType dtype) {
  switch (dtype) {
    case DataType::kInt32:
      return CNNL_DTYPE_INT32;
    case DataType::kInt64:
      return CNNL_DTYPE_INT64;
    case DataType::kUInt8:
      return CNNL_DTYPE_UINT8;
    case DataType::kFloat16:
      return CNNL_DTYPE_HALF;
    case DataType::kBFloat16:
      return CNNL_DTYPE_BFLOAT16;
    case DataType::kFloat32:
      return CNNL_DTYPE_FLOAT;
    default:
      return CNNL_DTYPE_INVALID;
  }
}

struct Layout : Owned<cnnlCreateTensorDescriptor, cnnlDestroyTensorDescriptor> {
  explicit Layout(const Tensor& tensor) {
    const Dimensions<std::int64_t> sizes(tensor.shape());
    const Dimensions<std::int64_t> strides(tensor.strides());
    INFINI_OPS_CNNL(cnnlSetTensorDescriptorEx_v2, *this, CNNL_LAYOUT_ARRAY,
                    CnnlTypeOf(tensor.dtype()), static_cast<int>(sizes.size()), sizes.data(),
                    strides.data());
  }
};

std::optional<cnnlCastDataType_t> CastOf(DataType from, DataType to) {
  using enum DataType;
  if (from == kFloat32 && to == kFloat16) return CNNL_CAST_FLOAT_TO_HALF;
  if (from == kFloat16 && to == kFloat32) return CNNL_CAST_HALF_TO_FLOAT;
  if (from == kFloat32 && to == kBFloat16) return CNNL_CAST_FLOAT_TO_BFLOAT16;
  if (from == kBFloat16 && to == kFloat32) return CNNL_CAST_BFLOAT16_TO_FLOAT;
  if (from == kInt32 && to == kInt64) return CNNL_CAST_INT32_TO_INT64;
  if (from == kInt64 && to == kInt32) return CNNL_CAST_INT64_TO_INT32;
  if (from == kInt32 && to == kFloat32) return CNNL_CAST_INT32_TO_FLOAT;
  return std::nullopt;
}

cnnlActivationMode_t ModeOf(Activation activation) {
  switch (activation) {
    case Activation::kRelu:
      return CNNL_ACTIVATION_RELU;
    case Activation::kSigmoid:
      return CNNL_ACTIVATION_SIGMOID;
    case Activation::kSilu:
      return CNNL_ACTIVATION_SILU;
    case Activation::kGelu:
    case Activation::kGeluTanh:
      return CNNL_ACTIVATION_GELU;
    case Activation::kSiluClamp:
      break;
  }
  FailOnUnhandled(activation);
}

// `out = input op (alpha * other)`, computed in fp32.
void Combine(Call& call, cnnlOpTensorDesc_t op, const Tensor& input, const Tensor& other,
             float alpha, const Tensor& out) {
  const cnnlHandle_t handle = HandleOf(call);
  const Owned<cnnlCreateOpTensorDescriptor, cnnlDestroyOpTensorDescriptor> operation;
  INFINI_OPS_CNNL(cnnlSetOpTensorDescriptor, operation, op, CNNL_DTYPE_FLOAT,
                  CNNL_NOT_PROPAGATE_NAN);
  const Layout vector(out);
  const float one = 1;
  const float zero = 0;
  std::size_t bytes = 0;
  INFINI_OPS_CNNL(cnnlGetOpTensorWorkspaceSize, handle, vector, vector, vector, &bytes);
  INFINI_OPS_CNNL(cnnlOpTensor, handle, operation, &one, vector, input.data(), &alpha, vector,
                  other.data(), call.Allocate(bytes), bytes, &zero, vector, out.data());
}

}  // namespace

void Copy(Call& call, const Tensor& input, const Tensor& out) {
  const cnnlHandle_t handle = HandleOf(call);
  const Layout from(input);
  const Layout to(out);
  std::size_t bytes = 0;
  INFINI_OPS_CNNL(cnnlGetCopyWorkspaceSize, handle, from, to, &bytes);
  INFINI_OPS_CNNL(cnnlCopy_v2, handle, from, input.data(), to, out.data(), call.Allocate(bytes),
                  bytes);
}

bool CanCast(DataType from, DataType to) { return CastOf(from, to).has_value(); }

void Cast(Call& call, const Tensor& input, const Tensor& out) {
  INFINI_OPS_CNNL(cnnlCastDataType, HandleOf(call), Layout(input), input.data(),
                  CastOf(input.dtype(), out.dtype()).value(), Layout(out), out.data());
}

void Add(Call& call, const Tensor& input, const Tensor& other, float alpha, const Tensor& out) {
  Combine(call, CNNL_OP_TENSOR_ADD, input, other, alpha, out);
}

void Multiply(Call& call, const Tensor& input, const Tensor& other, const Tensor& out) {
  Combine(call, CNNL_OP_TENSOR_MUL, input, other, 1, out);
}

void Activate(Call& call, Activation function, const Tensor& input, const Tensor& out) {
  const Owned<cnnlCreateActivationDescriptor, cnnlDestroyActivationDescriptor> activation;
  const auto set = [&](auto attribute, auto value) {
    INFINI_OPS_CNNL(cnnlSetActivationDescAttr, activation, attribute, &value, sizeof(value));
  };
  set(CNNL_ACTIVATION_MODE, ModeOf(function));
  set(CNNL_ACTIVATION_PREFERENCE, CNNL_COMPUTATION_HIGH_PRECISION);
  set(CNNL_ACTIVATION_NAN_PROP, CNNL_PROPAGATE_NAN);
  set(CNNL_ACTIVATION_APPROXIMATE, function == Activation::kGeluTanh);
  const Layout vector(out);
  INFINI_OPS_CNNL(cnnlActivationForward, HandleOf(call), activation, nullptr, vector, input.data(),
                  nullptr, vector, out.data());
}

void MultiplyMatrices(Call& call, const Tensor& a, const Tensor& b, const Tensor& out) {
  const cnnlHandle_t handle = HandleOf(call);
  const Owned<cnnlCreateMatMulDescriptor, cnnlDestroyMatMulDescriptor> product;
  const Owned<cnnlCreateMatMulAlgo, cnnlDestroyMatMulAlgo> algorithm;
  const Owned<cnnlCreateMatMulHeuristicResult, cnnlDestroyMatMulHeuristicResult> heuristic;
  const auto set = [&](cnnlMatMulDescAttribute_t attribute, std::int32_t value) {
    INFINI_OPS_CNNL(cnnlSetMatMulDescAttr, product, attribute, &value, sizeof(value));
  };
  const bool is_transposed = !b.IsContiguous();
  set(CNNL_MATMUL_DESC_TRANSB, is_transposed ? 1 : 0);
  set(CNNL_MATMUL_ALLOW_TF32, 0);
  set(CNNL_MATMUL_DESC_COMPUTE_TYPE, CNNL_DTYPE_FLOAT);
  const Layout left(a);
  const Layout right(is_transposed ? Transpose(b, 1, 2) : b);
  const Layout result(out);

  cnnlMatMulHeuristicResult_t best = heuristic;
  int count = 0;
  std::size_t bytes = 0;
  INFINI_OPS_CNNL(cnnlGetBatchMatMulExAlgoHeuristic, handle, product, left, right, result, nullptr,
                  1, &best, &count);
  INFINI_OPS_CNNL(cnnlGetBatchMatMulExHeuristicResult, best, algorithm, &bytes);
  const float one = 1;
  const float zero = 0;
  INFINI_OPS_CNNL(cnnlBatchMatMulEx, handle, product, algorithm, &one, left, a.data(), right,
                  b.data(), &zero, result, out.data(), call.Allocate(bytes), bytes);
}

void RmsNorm(Call& call, const Tensor& input, const Tensor& weight, float eps, const Tensor& out) {
  constexpr int kAxis = 1;
  const cnnlHandle_t handle = HandleOf(call);
  const Owned<cnnlCreateNormDesc, cnnlDestroyNormDesc> norm;
  const Layout rows(input);
  const Tensor roots = call.Empty({input.size(0)}, DataType::kFloat32);
  std::size_t bytes = 0;
  INFINI_OPS_CNNL(cnnlGetRmsNormOpWorkspaceSize, handle, kAxis, rows, &bytes);
  INFINI_OPS_CNNL(cnnlRmsNormForward_v2, handle, kAxis, eps, norm, rows, input.data(),
                  Layout(weight), weight.data(), nullptr, call.Allocate(bytes), bytes, rows,
                  out.data(), Layout(roots), roots.data());
}

void Softmax(Call& call, const Tensor& input, const Tensor& out) {
  const Layout rows(Unsqueeze(input, 0));  // It takes three dimensions.
  INFINI_OPS_CNNL(cnnlSoftmaxForward, HandleOf(call), CNNL_SOFTMAX_ACCURATE,
                  CNNL_SOFTMAX_MODE_LOW_DIMENSION, nullptr, rows, input.data(), nullptr, rows,
                  out.data());
}

void GatherRows(Call& call, const Tensor& weight, const Tensor& ids, const Tensor& out) {
  INFINI_OPS_CNNL(cnnlEmbeddingForward_v2, HandleOf(call), Layout(weight), weight.data(),
                  Layout(ids), ids.data(), /*padding_idx=*/-1, nullptr, nullptr, Layout(out),
                  out.data());
}

}  // namespace infini::ops::composed::vendor
