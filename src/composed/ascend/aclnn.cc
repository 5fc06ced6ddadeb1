// composed/vendor.h in aclnn, the operator library of Huawei's CANN.

#include <aclnn/acl_meta.h>
#include <aclnnop/aclnn_add.h>
#include <aclnnop/aclnn_cast.h>
#include <aclnnop/aclnn_copy.h>
#include <aclnnop/aclnn_embedding.h>
#include <aclnnop/aclnn_gelu_v2.h>
#include <aclnnop/aclnn_matmul.h>
#include <aclnnop/aclnn_mul.h>
#include <aclnnop/aclnn_relu.h>
#include <aclnnop/aclnn_rms_norm.h>
#include <aclnnop/aclnn_sigmoid.h>
#include <aclnnop/aclnn_silu.h>
#include <aclnnop/aclnn_softmax.h>

#include <cstdint>
#include <memory>

#include "composed/vendor.h"

namespace infini::ops::composed::vendor {
namespace {

aclDataType AclTypeOf(DataType dtype) {
  switch (dtype) {
    case DataType::kInt8:
      return ACL_INT8;
    case DataType::kInt16:
      return ACL_INT16;
    case DataType::kInt32:
      return ACL_INT32;
    case DataType::kInt64:
      return ACL_INT64;
    case DataType::kUInt8:
      return ACL_UINT8;
    case DataType::kFloat16:
      return ACL_FLOAT16;
    case DataType::kBFloat16:
      return ACL_BF16;
    case DataType::kFloat32:
      return ACL_FLOAT;
    case DataType::kBool:
      return ACL_BOOL;
    default:
      return ACL_DT_UNDEFINED;
  }
}

class AclTensor {
 public:
  explicit AclTensor(const Tensor& tensor) {
    const Dimensions<std::int64_t> sizes(tensor.shape());
    const Dimensions<std::int64_t> strides(tensor.strides());
    // A strided view is refused unless its storage is one dimension that spans it.
    std::int64_t span = 1;
    for (std::size_t dim = 0; dim < sizes.size(); ++dim) span += (sizes[dim] - 1) * strides[dim];
    tensor_ = aclCreateTensor(sizes.data(), sizes.size(), AclTypeOf(tensor.dtype()), strides.data(),
                              0, ACL_FORMAT_ND, &span, 1, tensor.data());
    if (tensor_ == nullptr) Fail(Error::Kind::kBackend, "aclnn cannot describe ", tensor);
  }
  ~AclTensor() { aclDestroyTensor(tensor_); }
  AclTensor(const AclTensor&) = delete;
  AclTensor& operator=(const AclTensor&) = delete;

  operator aclTensor*() const { return tensor_; }

 private:
  aclTensor* tensor_;
};

// The two phases of an operator. The descriptors in `arguments` outlive both.
template <typename Plan, typename Launch, typename... Arguments>
void RunPhases(Call& call, const char* name, Plan plan, Launch launch,
               const Arguments&... arguments) {
  std::uint64_t bytes = 0;
  aclOpExecutor* executor = nullptr;
  CheckAcl(plan(arguments..., &bytes, &executor), name);
  CheckAcl(launch(call.Allocate(bytes), bytes, executor, call.stream()), name);
}

#define INFINI_OPS_ACLNN(call, name, ...) \
  RunPhases(call, #name, name##GetWorkspaceSize, name, __VA_ARGS__)

}  // namespace

void Copy(Call& call, const Tensor& input, const Tensor& out) {
  INFINI_OPS_ACLNN(call, aclnnInplaceCopy, AclTensor(out), AclTensor(input));
}

bool CanCast(DataType from, DataType to) {
  return AclTypeOf(from) != ACL_DT_UNDEFINED && AclTypeOf(to) != ACL_DT_UNDEFINED;
}

void Cast(Call& call, const Tensor& input, const Tensor& out) {
  INFINI_OPS_ACLNN(call, aclnnCast, AclTensor(input), AclTypeOf(out.dtype()), AclTensor(out));
}

void Add(Call& call, const Tensor& input, const Tensor& other, float alpha, const Tensor& out) {
  const std::unique_ptr<aclScalar, decltype(&aclDestroyScalar)> factor(
      aclCreateScalar(&alpha, ACL_FLOAT), aclDestroyScalar);
  INFINI_OPS_ACLNN(call, aclnnAdd, AclTensor(input), AclTensor(other), factor.get(),
                   AclTensor(out));
}

void Multiply(Call& call, const Tensor& input, const Tensor& other, const Tensor& out) {
  INFINI_OPS_ACLNN(call, aclnnMul, AclTensor(input), AclTensor(other), AclTensor(out));
}

void Activate(Call& call, Activation activation, const Tensor& input, const Tensor& out) {
  const AclTensor x(input);
  const AclTensor y(out);
  switch (activation) {
    case Activation::kRelu:
      return INFINI_OPS_ACLNN(call, aclnnRelu, x, y);
    case Activation::kSigmoid:
      return INFINI_OPS_ACLNN(call, aclnnSigmoid, x, y);
    case Activation::kSilu:
      return INFINI_OPS_ACLNN(call, aclnnSilu, x, y);
    case Activation::kGelu:
    case Activation::kGeluTanh: {
      const std::int64_t uses_tanh = activation == Activation::kGeluTanh ? 1 : 0;
      return INFINI_OPS_ACLNN(call, aclnnGeluV2, x, uses_tanh, y);
    }
    case Activation::kSiluClamp:
      break;
  }
  FailOnUnhandled(activation);
}

void MultiplyMatrices(Call& call, const Tensor& a, const Tensor& b, const Tensor& out) {
  constexpr std::int8_t kKeepDataType = 0;  // No lower precision inside the cube unit.
  INFINI_OPS_ACLNN(call, aclnnMatmul, AclTensor(a), AclTensor(b), AclTensor(out), kKeepDataType);
}

void RmsNorm(Call& call, const Tensor& input, const Tensor& weight, float eps, const Tensor& out) {
  const Tensor reciprocals = call.Empty({input.size(0), Tensor::Size{1}}, DataType::kFloat32);
  INFINI_OPS_ACLNN(call, aclnnRmsNorm, AclTensor(input), AclTensor(weight), double{eps},
                   AclTensor(out), AclTensor(reciprocals));
}

void Softmax(Call& call, const Tensor& input, const Tensor& out) {
  INFINI_OPS_ACLNN(call, aclnnSoftmax, AclTensor(input), std::int64_t{1}, AclTensor(out));
}

void GatherRows(Call& call, const Tensor& weight, const Tensor& ids, const Tensor& out) {
  INFINI_OPS_ACLNN(call, aclnnEmbedding, AclTensor(weight), AclTensor(ids), AclTensor(out));
}

}  // namespace infini::ops::composed::vendor
