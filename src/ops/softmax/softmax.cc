#include "infini/ops/softmax.h"

#include <cmath>

#include "core/define.h"
#include "infini/ops/cast.h"
#include "infini/ops/causal_softmax.h"
#include "infini/ops/causal_softmax_infinilm.h"
#include "infini/ops/scaled_softmax.h"
#include "infini/ops/scaled_softmax_infinilm.h"
#include "infini/ops/softmax_infinilm.h"
#include "primitives/softmax/row_softmax.h"

namespace infini::ops {
namespace {

// The other dimensions keep their order, so that neighbouring rows stay neighbours.
Tensor MoveToLast(Tensor tensor, std::int64_t dim) {
  if (tensor.ndim() == 0) return Unsqueeze(tensor, 0);
  const auto rank = static_cast<std::int64_t>(tensor.ndim());
  for (dim += dim < 0 ? rank : 0; dim + 1 < rank; ++dim) tensor = Transpose(tensor, dim, dim + 1);
  return tensor;
}

RowSoftmax::Args RowsOf(const Tensor& input, const Tensor& out, double scale,
                        std::int64_t queries) {
  return {input.data(), out.data(),       out.dtype(),
          Dim(out, -1), input.stride(-1), out.stride(-1),
          scale,        queries,          StridedSpace<2>::Rows({&input, &out})};
}

}  // namespace

void ScaledSoftmaxInfinilm::Check(const Args& args) {
  RequireAnyFloat("input", args.input);
  RequireRankAtLeast("input", args.input, 1);
  Require(std::isfinite(args.scale), "scale must be finite, got ", args.scale);
  RequireAlike("out", args.out, "input", args.input);
}

void ScaledSoftmaxInfinilm::Lower(const Context& context, const Args& args) {
  if (args.out.numel() == 0) return;
  Run<RowSoftmax>(context, RowsOf(args.input, args.out, args.scale, 1));
}

INFINI_OPS_DEFINE(ScaledSoftmaxInfinilm, RowSoftmax);

void CausalSoftmaxInfinilm::Check(const Args& args) {
  RequireFloat("input", args.input);
  RequireRankAtLeast("input", args.input, 2);
  Require(args.input.size(-2) <= args.input.size(-1),
          "input must be [..., Q, K] with Q <= K, got shape ", args.input.shape());
  RequireAlike("out", args.out, "input", args.input);
}

void CausalSoftmaxInfinilm::Lower(const Context& context, const Args& args) {
  if (args.out.numel() == 0) return;
  Run<RowSoftmax>(context, RowsOf(args.input, args.out, 1, Dim(args.input, -2)));
}

INFINI_OPS_DEFINE(CausalSoftmaxInfinilm, RowSoftmax);

void Softmax::Check(const Args& args) {
  RequireDimension("dim", args.dim, args.input);
  RequireShape("out", args.out, args.input.shape(), "input", args.input);
  if (args.dtype) {
    RequireDataType("out", args.out, {*args.dtype});
    RequireAnyFloat("out", args.out);
  } else {
    RequireAnyFloat("input", args.input);
    RequireSameDataType("out", args.out, "input", args.input);
  }
}

void Softmax::Lower(const Context& context, const Args& args) {
  if (args.out.numel() == 0) return;
  const bool casts = args.input.dtype() != args.out.dtype();
  const RowSoftmax::Args rows = RowsOf(MoveToLast(casts ? args.out : args.input, args.dim),
                                       MoveToLast(args.out, args.dim), 1, 1);
  if (casts) {
    Rehearse<RowSoftmax>(context, rows);
    Run<Cast>(context, {args.input, args.out});
  }
  Run<RowSoftmax>(context, rows);
}

INFINI_OPS_DEFINE(Softmax, RowSoftmax);

void ScaledSoftmax::Forward(const Context& context, const Arguments& arguments) {
  Run<ScaledSoftmaxInfinilm>(context, arguments.As<ScaledSoftmaxInfinilm>());
}

INFINI_OPS_DEFINE(ScaledSoftmax, ScaledSoftmaxInfinilm);

void CausalSoftmax::Forward(const Context& context, const Arguments& arguments) {
  Run<CausalSoftmaxInfinilm>(context, arguments.As<CausalSoftmaxInfinilm>());
}

INFINI_OPS_DEFINE(CausalSoftmax, CausalSoftmaxInfinilm);

void SoftmaxInfinilm::Forward(const Context& context, const Arguments& arguments) {
  Run<Softmax>(context, arguments.As<Softmax>());
}

INFINI_OPS_DEFINE(SoftmaxInfinilm, Softmax);

}  // namespace infini::ops
