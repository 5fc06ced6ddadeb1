#include "infini/ops/embedding.h"

#include <cmath>
#include <utility>

#include "core/define.h"
#include "primitives/elementwise/elementwise.h"
#include "primitives/elementwise/limit_row_norms.h"

namespace infini::ops {

void Embedding::Check(const Args& args) {
  RequireFloat("weight", args.weight);
  RequireRank("weight", args.weight, 2);
  RequireIndices("indices", args.indices);
  const std::int64_t rows = Dim(args.weight, 0);
  // The default of -1 means none, and so also suits a table without rows.
  Require(args.padding_idx == -1 || (args.padding_idx >= -rows && args.padding_idx < rows),
          "padding_idx must be in [", -rows, ", ", rows, ") to match weight ", args.weight.shape(),
          ", got ", args.padding_idx);
  Tensor::Shape shape = args.indices.shape();
  shape.push_back(args.weight.size(1));
  RequireShape("out", args.out, shape, "indices", args.indices);
  RequireSameDataType("out", args.out, "weight", args.weight);
}

void Embedding::Forward(const Context& context, const Arguments& arguments) {
  const bool is_input_first = arguments.Has("input");
  const std::optional<std::int64_t> padding_idx = arguments["padding_idx"];
  Args args{arguments["weight"],      arguments[is_input_first ? "input" : "indices"],
            padding_idx.value_or(-1), arguments["scale_grad_by_freq"],
            arguments["sparse"],      arguments["out"]};
  if (is_input_first) RequireIndices("input", args.indices);
  // Without keywords, only the dtypes tell the two orders apart.
  if (!is_input_first && IsInteger(args.weight.dtype()) && !IsInteger(args.indices.dtype())) {
    std::swap(args.weight, args.indices);
  }
  const std::optional<double> max_norm = arguments["max_norm"];
  if (max_norm) {
    const double norm_type = arguments["norm_type"];
    Require(!std::isnan(norm_type), "norm_type must be a number, got ", norm_type);
    Check(args);
    Run<LimitRowNorms>(context, {args.weight, args.indices, {*max_norm, norm_type}});
  }
  if (args.out.numel() == 0) return Check(args);
  Run<Embedding>(context, args);
}

INFINI_OPS_DEFINE(Embedding);

}  // namespace infini::ops
