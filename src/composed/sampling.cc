// No vendor's sampler has our order of tokens or our random numbers, so the CPU's kernel draws.

#include "primitives/sampling/sampling.h"

#include <cstdint>
#include <list>
#include <vector>

#include "composed/layout.h"
#include "core/check.h"
#include "core/platform.h"

namespace infini::ops::composed {
namespace {

bool SampleOnHost(const Context& context, const Sampling::Args& args) {
  const Tensor logits(args.logits, {args.logit_rows, args.vocabulary}, args.dtype, context.device,
                      {args.row_stride, args.token_stride});
  const Tensor out(args.out, {args.batch}, args.out_dtype, context.device, {args.out_stride});
  if (!AreAddressable({&logits, &out})) return false;
  Call call(context);
  std::list<std::vector<char>> copies;
  const auto on_host = [&](const Tensor& tensor) {
    return copies.emplace_back(Downloaded(call, tensor)).data();
  };

  Sampling::Args host = args;
  for (sampling::Column* column :
       {&host.k, &host.p, &host.temperature, &host.seed, &host.offset, &host.indices}) {
    if (!*column || column->on_host) continue;
    const Tensor values(column->data, {args.batch}, column->dtype, context.device,
                        {column->stride});
    if (!AreAddressable({&values})) return false;
    *column = {on_host(values), 1, column->dtype, true};
  }
  for (std::int64_t row = 0; host.indices && row < args.batch; ++row) {
    RequireIndex("indices", host.indices.Integer(row), args.logit_rows);
  }
  host.logits = on_host(logits);
  host.row_stride = args.vocabulary;
  host.token_stride = 1;
  std::vector<std::int64_t> tokens(out.numel());  // Large enough for either dtype.
  host.out = tokens.data();
  host.out_stride = 1;

  Run<Sampling>({context.op, Device(), ActiveLevel(Device()), Handle(), kNativeSlot, false}, host);
  Assign(call, Uploaded(call, tokens.data(), out.shape(), out.dtype()), out);
  return true;
}

INFINI_OPS_COMPOSED_KERNEL(Sampling, SampleOnHost, Features(kTopKTopPSampling, DataType::kFloat64));

}  // namespace
}  // namespace infini::ops::composed
