// An expert layer of so few slots that hardly two share an expert. There is no sort: each slot is a
// group of its own, and the streaming product finds its expert in the ids.

#include <cstdint>

#include "gpu/experts/layer/rows.h"
#include "gpu/experts/sm90/few_slots.h"
#include "gpu/product/sm90/streaming/ragged/slots.cuh"

namespace infini::ops::gpu {
namespace {

bool UnsortedExpertLayer(const Context& context, const ExpertLayer::Args& args) {
  using streaming::ragged::LaunchOnSlots;
  using streaming::ragged::Slots;
  const std::int64_t slots = args.num_tokens * args.choices.top_k;
  if (!HasFewSlots(args) || slots > Slots::kMost ||
      !streaming::ragged::TakesWeights(args.gate_up) ||
      !streaming::ragged::TakesWeights(args.down)) {
    return false;
  }
  const SlotRows inner(context, args, args.down.k), results(context, args, args.down.n);
  const Scratch rows(context, slots * sizeof(int));
  const auto project = [&](experts::Projection product, const MatrixView& input,
                           const SlotRows& out, const Slots& groups) {
    product.m = slots;
    product.out = out.view();
    // fp8 quantizes all of the first product's rows.
    product.groups.may_skip_padding = !groups.is_first || !args.down.TakesFloat8Rows();
    const ProductInput held(context, product, input, groups.is_first ? args.num_tokens : slots);
    return LaunchOnSlots(context, product, groups);
  };

  const Slots second{ExpertOfSlot(context, args.choices)};
  Slots first = second;
  first.is_first = true;
  first.rows = rows.data<int>();
  // They decline tokens that TMA cannot read. Only scratch memory has been written by then.
  if (!project(args.gate_up, args.input, inner, first) ||
      !project(args.down, inner.view(), results, second)) {
    return false;
  }
  ExpertSum::Args sum = args.SumOfRows(results.view().data, first.rows);
  sum.are_rows_settled = true;
  Run<ExpertSum>(context, sum);
  return true;
}

INFINI_OPS_GPU_KERNEL(ExpertLayer, UnsortedExpertLayer, Level::kSm90,
                      Features(streaming::ragged::kFeatures, experts::kIdTypes));

}  // namespace
}  // namespace infini::ops::gpu
