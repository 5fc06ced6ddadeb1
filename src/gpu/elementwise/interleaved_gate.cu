// A gate whose `g` and `u` alternate in memory. A thread loads two neighbouring vectors of pairs,
// and stores one of results.

#include "gpu/elementwise/gate_vectors.cuh"
#include "gpu/elementwise/map_elements.cuh"

namespace infini::ops::gpu {
namespace {

template <typename T>
__global__ void __launch_bounds__(kItemThreads)
    InterleavedGateKernel(const ElementProblem<T, T> problem, const Gate gate) {
  constexpr int kSize = kVectorSize<T>;
  using Vec = Vector<T, kSize>;
  ForEachPlannedItem(problem.items, [&](std::int64_t item) {
    const Offsets<3> offsets = problem.space[item * kSize];
    const T* const pairs = problem.inputs[0] + offsets[kInputElement];
    if (blockIdx.x < kEarlyBlocks) Prefetch(pairs);
    return [&, pairs, out = problem.out + offsets[kOutElement]] {
      Vec g[] = {Vec::Load(pairs)}, u[] = {Vec::Load(pairs + kSize)};
      Deinterleave(g[0], u[0]);
      GateVectors(gate, g, u);
      g[0].Store(out);
    };
  });
}

bool InterleavedGate(const Context& context, const MapElements::Args& args) {
  const Tensor &g = args.input, &u = args.other, &out = args.out;
  if (!AreAlignedPairs(g, u) || g.shape() != out.shape() || u.shape() != out.shape() ||
      !HasAlignedRows(out, kVectorBytes) || out.size(-1) * out.element_size() % kVectorBytes != 0) {
    return false;
  }
  DispatchHalfFloat(out.dtype(), [&](auto zero) {
    using T = decltype(zero);
    const StridedSpace<3> space({&out, &g, &u}, out.ndim());
    const ElementProblem<T, T> problem{
        DataAs<T>(out), {DataAs<T>(g), DataAs<T>(u)}, 0, space.count / kVectorSize<T>, space};
    Launch(context, InterleavedGateKernel<T>, ShapeForItems(problem.items), problem, args.gate);
  });
  return true;
}

INFINI_OPS_GPU_KERNEL(MapElements, InterleavedGate, Level::kPortable,
                      Features(kHalfFloats, MapElements::Function::kGate, kGateActivations),
                      /*priority=*/4);

}  // namespace
}  // namespace infini::ops::gpu
