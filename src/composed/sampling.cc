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
  const sampling::Logits& rows = args.logits;
  const Tensor logits(rows.data, {rows.rows, rows.vocabulary}, rows.dtype, context.device,
                      {rows.row_stride, rows.token_stride});
  const Tensor out(args.out.view.data, {args.batch}, args.out.dtype, context.device,
                   {args.out.view.strides[0]});
  if (!AreAddressable({&logits, &out})) return false;
  Call call(context);
  std::list<std::vector<char>> copies;
  const auto on_host = [&](const Tensor& tensor) {
    return copies.emplace_back(Downloaded(call, tensor)).data();
  };

  Sampling::Args host = args;
  for (sampling::Column* column :
       {&host.filters.k, &host.filters.p, &host.filters.min_p, &host.filters.temperature,
        &host.stream.seed, &host.stream.offset, &host.indices}) {
    if (!*column || column->on_host) continue;
    const Tensor values(column->data, {args.batch}, column->dtype, context.device,
                        {column->stride});
    if (!AreAddressable({&values})) return false;
    *column = {on_host(values), 1, column->dtype, true};
  }
  for (std::int64_t row = 0; host.indices && row < args.batch; ++row) {
    RequireIndex("indices", host.indices.Integer(row), rows.rows);
  }
  host.logits.data = on_host(logits);
  host.logits.row_stride = rows.vocabulary;
  host.logits.token_stride = 1;
  std::vector<std::int64_t> tokens(out.numel());  // Large enough for either dtype.
  host.out.view.data = tokens.data();
  host.out.view.strides[0] = 1;

  Run<Sampling>({context.op, Device(), ActiveLevel(Device()), Handle(), kNativeSlot, false}, host);
  Assign(call, Uploaded(call, tokens.data(), out.shape(), out.dtype()), out);
  return true;
}

INFINI_OPS_COMPOSED_KERNEL(Sampling, SampleOnHost, Features(kTopKTopPSampling, DataType::kFloat64));

}  // namespace
}  // namespace infini::ops::composed
