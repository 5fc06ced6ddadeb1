// Slot 8, with the parameters of torch's Python functions where those differ from ATen's.

#include <ATen/ExpandUtils.h>
#include <ATen/ops/binary_cross_entropy.h>
#include <ATen/ops/huber_loss.h>
#include <ATen/ops/max_unpool2d.h>
#include <ATen/ops/max_unpool3d.h>
#include <ATen/ops/mse_loss.h>
#include <ATen/ops/multi_margin_loss.h>
#include <ATen/ops/multilabel_margin_loss.h>
#include <ATen/ops/nll_loss_nd.h>
#include <ATen/ops/smooth_l1_loss.h>
#include <ATen/ops/soft_margin_loss.h>
#include <ATen/ops/tensordot.h>

#include <cstdint>
#include <numeric>
#include <optional>
#include <string_view>
#include <vector>

#include "core/check.h"
#include "core/schema.h"
#include "torch/boxing.h"
#include "torch/reduced_loss.h"
#include "torch/slots.h"
#include "torch/tensors.h"

namespace infini::ops::torch_backend {
namespace {

using Sizes = std::vector<std::int64_t>;

// A call's arguments by name, in ATen's types.
class AtenArguments {
 public:
  explicit AtenArguments(const Arguments& arguments) : arguments_(arguments) {}

  c10::IValue operator[](std::string_view name) const {
    const auto i = static_cast<std::size_t>(arguments_.schema().Find(name));
    return ToIValue(arguments_, i, [](const Tensor& tensor) { return Borrow(tensor); });
  }

  at::Tensor tensor(std::string_view name) const { return (*this)[name].toTensor(); }
  Sizes sizes(std::string_view name) const { return (*this)[name].toIntVector(); }
  std::int64_t integer(std::string_view name) const { return arguments_[name]; }
  std::optional<at::Tensor> optional(std::string_view name) const {
    return (*this)[name].toOptional<at::Tensor>();
  }

  // The deprecated `size_average` and `reduce` win over `reduction` if either is given.
  std::int64_t reduction() const {
    const std::optional<bool> size_average = arguments_["size_average"];
    const std::optional<bool> reduce = arguments_["reduce"];
    if (size_average.has_value() || reduce.has_value()) {
      if (!reduce.value_or(true)) return at::Reduction::None;
      return size_average.value_or(true) ? at::Reduction::Mean : at::Reduction::Sum;
    }
    const std::string_view name = arguments_["reduction"];
    if (name == "none") return at::Reduction::None;
    if (name == "sum") return at::Reduction::Sum;
    Require(name == "mean", "reduction must be 'none', 'mean' or 'sum', got '", name, "'");
    return at::Reduction::Mean;
  }

  void RequireShapeOfInput(std::string_view name) const {
    const Tensor input = arguments_["input"];
    RequireShape(name, arguments_[name], input.shape(), "input", input);
  }

 private:
  const Arguments& arguments_;
};

class PythonFunction final : public Overload {
 public:
  using Function = at::Tensor (*)(const AtenArguments&);

  explicit PythonFunction(Function function) : function_(function) {}

  void Call(const Context& context, const Arguments& arguments) const override {
    if (context.check_only) return;
    const at::Tensor result = function_(AtenArguments(arguments));
    Tensor out = arguments["out"];
    if (result.dim() == 0 && arguments.Has("reduction")) out = PlaceOfReducedLoss(arguments, out);
    RequireFits("out", out, result);
    Store(result, out);
  }

 private:
  Function function_;
};

void AddFunction(std::string_view schema, PythonFunction::Function function) {
  AddOverload(schema, kAtenSlot, new PythonFunction(function));
}

at::Tensor SortingIndices(const AtenArguments& a) {
  return a.tensor("input").argsort(a["stable"].toBool(), a.integer("dim"),
                                   a["descending"].toBool());
}

// The last `dims` dimensions of `a` with the first of `b`.
at::Tensor Contract(const AtenArguments& a) {
  const at::Tensor left = a.tensor("a");
  const at::Tensor right = a.tensor("b");
  const std::int64_t dims = a.integer("dims");
  const std::int64_t most = std::min(left.dim(), right.dim());
  Require(dims >= 0 && dims <= most, "dims must be in [0, ", most, "], got ", dims);
  Sizes of_left(static_cast<std::size_t>(dims));
  Sizes of_right(of_left);
  std::iota(of_left.begin(), of_left.end(), -dims);
  std::iota(of_right.begin(), of_right.end(), 0);
  return at::tensordot(left, right, of_left, of_right);
}

template <std::size_t kRank>
at::Tensor Unpool(const AtenArguments& a) {
  const at::Tensor input = a.tensor("input");
  Require(input.dim() > std::int64_t{kRank}, "input must have more than ", kRank,
          " dimensions, got ", input.dim());
  const auto per_dimension = [&](std::string_view name) {
    Sizes sizes = a.sizes(name);
    if (name == "output_size" && sizes.size() == kRank + 2) {  // With the batch and the channels.
      sizes.erase(sizes.begin(), sizes.begin() + 2);
    }
    Require(sizes.size() == kRank, name, " must have ", kRank, " elements, got ", sizes.size());
    return sizes;
  };
  const Sizes kernel = per_dimension("kernel_size");
  const Sizes stride = a["stride"].isNone() ? kernel : per_dimension("stride");
  const Sizes padding = per_dimension("padding");
  const bool has_size = !a["output_size"].isNone();
  Sizes size = has_size ? per_dimension("output_size") : Sizes(kRank);
  for (std::size_t d = 0; d < kRank; ++d) {
    const std::int64_t pooled = input.sizes().slice(input.sizes().size() - kRank)[d];
    const std::int64_t natural = (pooled - 1) * stride[d] + kernel[d] - 2 * padding[d];
    if (!has_size) size[d] = natural;
    Require(std::abs(size[d] - natural) < stride[d], "output_size[", d, "] must be between ",
            natural - stride[d], " and ", natural + stride[d], ", got ", size[d]);
  }
  if (kRank == 2) return at::max_unpool2d(input, a.tensor("indices"), size);
  return at::max_unpool3d(input, a.tensor("indices"), size, stride, padding);
}

at::Tensor CrossEntropy(const AtenArguments& a) {
  a.RequireShapeOfInput("target");
  const at::Tensor target = a.tensor("target");
  std::optional<at::Tensor> weight = a.optional("weight");
  if (weight) weight = weight->expand(at::infer_size(target.sizes(), weight->sizes()));
  return at::binary_cross_entropy(a.tensor("input"), target, weight, a.reduction());
}

// `loss(input, target, reduction)` of the two broadcast together.
template <typename Loss>
at::Tensor BroadcastLoss(const AtenArguments& a, std::int64_t reduction, const Loss& loss) {
  const at::Tensor input = a.tensor("input");
  const at::Tensor target = a.tensor("target");
  const Sizes sizes = at::infer_size(input.sizes(), target.sizes());
  return loss(input.expand(sizes), target.expand(sizes), reduction);
}

// The weighted mean divides by the sum of the weights, or by their number.
template <typename Loss>
at::Tensor WeightedLoss(const AtenArguments& a, bool divides_by_sum, const Loss& loss) {
  const std::int64_t reduction = a.reduction();
  const std::optional<at::Tensor> weight = a.optional("weight");
  if (!weight) return BroadcastLoss(a, reduction, loss);
  a.RequireShapeOfInput("weight");
  at::Tensor losses = BroadcastLoss(a, at::Reduction::None, loss).mul(*weight);
  if (reduction == at::Reduction::None) return losses;
  if (reduction == at::Reduction::Sum) return losses.sum();
  return divides_by_sum ? losses.sum().div(weight->sum()) : losses.mean();
}

at::Tensor Huber(const AtenArguments& a) {
  return WeightedLoss(a, false, [&](const auto& input, const auto& target, auto reduction) {
    return at::huber_loss(input, target, reduction, a["delta"].toDouble());
  });
}

at::Tensor SquaredError(const AtenArguments& a) { return WeightedLoss(a, true, at::mse_loss); }

at::Tensor SmoothL1(const AtenArguments& a) {
  return BroadcastLoss(a, a.reduction(),
                       [&](const auto& input, const auto& target, auto reduction) {
                         return at::smooth_l1_loss(input, target, reduction, a["beta"].toDouble());
                       });
}

at::Tensor MultiMargin(const AtenArguments& a) {
  return at::multi_margin_loss(a.tensor("input"), a.tensor("target"), a.integer("p"),
                               a["margin"].toDouble(), a.optional("weight"), a.reduction());
}

at::Tensor MultilabelMargin(const AtenArguments& a) {
  return at::multilabel_margin_loss(a.tensor("input"), a.tensor("target"), a.reduction());
}

at::Tensor NegativeLogLikelihood(const AtenArguments& a) {
  return at::nll_loss_nd(a.tensor("input"), a.tensor("target"), a.optional("weight"), a.reduction(),
                         a.integer("ignore_index"));
}

at::Tensor SoftMargin(const AtenArguments& a) {
  return at::soft_margin_loss(a.tensor("input"), a.tensor("target"), a.reduction());
}

[[maybe_unused]] const bool kPythonFunctionsAdded = [] {
  AddFunction(R"schema(argsort(Tensor input, int dim=-1, bool descending=False, bool stable=False,
      Tensor(a!) out) -> ())schema",
              SortingIndices);
  AddFunction(R"schema(tensordot(Tensor a, Tensor b, int dims=2, Tensor(a!) out) -> ())schema",
              Contract);
  AddFunction(R"schema(max_unpool2d(Tensor input, Tensor indices, int[2] kernel_size,
      int[2]? stride=None, int[2] padding=0, int[]? output_size=None, Tensor(a!) out) -> ())schema",
              Unpool<2>);
  AddFunction(R"schema(max_unpool3d(Tensor input, Tensor indices, int[3] kernel_size,
      int[3]? stride=None, int[3] padding=0, int[]? output_size=None, Tensor(a!) out) -> ())schema",
              Unpool<3>);
  AddFunction(R"schema(binary_cross_entropy(Tensor input, Tensor target, Tensor? weight=None,
      bool? size_average=None, bool? reduce=None, str reduction='mean',
      Tensor(a!) out) -> ())schema",
              CrossEntropy);
  AddFunction(R"schema(huber_loss(Tensor input, Tensor target, Tensor? weight=None,
      str reduction='mean', float delta=1.0, Tensor(a!) out) -> ())schema",
              Huber);
  AddFunction(R"schema(mse_loss(Tensor input, Tensor target, Tensor? weight=None,
      bool? size_average=None, bool? reduce=None, str reduction='mean',
      Tensor(a!) out) -> ())schema",
              SquaredError);
  AddFunction(R"schema(multi_margin_loss(Tensor input, Tensor target, Tensor? weight=None, int p=1,
      float margin=1.0, bool? size_average=None, bool? reduce=None, str reduction='mean',
      Tensor(a!) out) -> ())schema",
              MultiMargin);
  AddFunction(R"schema(multilabel_margin_loss(Tensor input, Tensor target, bool? size_average=None,
      bool? reduce=None, str reduction='mean', Tensor(a!) out) -> ())schema",
              MultilabelMargin);
  AddFunction(R"schema(nll_loss(Tensor input, Tensor target, Tensor? weight=None,
      bool? size_average=None, int ignore_index=-100, bool? reduce=None, str reduction='mean',
      Tensor(a!) out) -> ())schema",
              NegativeLogLikelihood);
  AddFunction(R"schema(smooth_l1_loss(Tensor input, Tensor target, bool? size_average=None,
      bool? reduce=None, str reduction='mean', float beta=1.0, Tensor(a!) out) -> ())schema",
              SmoothL1);
  AddFunction(R"schema(soft_margin_loss(Tensor input, Tensor target, bool? size_average=None,
      bool? reduce=None, str reduction='mean', Tensor(a!) out) -> ())schema",
              SoftMargin);
  return true;
}();

}  // namespace
}  // namespace infini::ops::torch_backend
