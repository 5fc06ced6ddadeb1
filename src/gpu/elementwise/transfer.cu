// `copy` between the CPU and a GPU. The bus moves only contiguous bytes: a strided CPU tensor is
// packed on the CPU, and every other change of layout or dtype is a kernel's work.

#include <cstring>
#include <vector>

#include "gpu/base/launch.h"
#include "gpu/base/scratch.h"
#include "infini/ops/copy.h"
#include "primitives/elementwise/any_element.h"
#include "primitives/elementwise/elementwise.h"
#include "primitives/elementwise/operators.h"

namespace infini::ops::gpu {
namespace {

std::size_t BytesOf(const Tensor& tensor) { return tensor.numel() * tensor.element_size(); }

Tensor PackedLike(const Tensor& tensor, void* data, Device device) {
  return {data, tensor.shape(), tensor.dtype(), device};
}

// Between CPU tensors of one shape and dtype. The CPU kernels may not be in this build.
void Repack(const Tensor& target, const Tensor& source) {
  const StridedSpace<2> space({&target, &source}, target.ndim());
  const auto& row = space.dimensions[0];
  const std::int64_t run = row.strides[0] == 1 && row.strides[1] == 1 ? row.size : 1;
  const auto bytes = static_cast<std::int64_t>(target.element_size());
  for (std::int64_t position = 0; position < space.count; position += run) {
    const Offsets<2> offsets = space[position];
    std::memcpy(DataAs<char>(target) + offsets[0] * bytes,
                DataAs<char>(source) + offsets[1] * bytes, run * bytes);
  }
}

bool CopyAcrossTheBus(const Context& context, const Copy::Args& args) {
  if (args.src.device() == args.out.device()) return false;
  const bool uploads = args.out.device() == context.device;
  const Tensor& host = uploads ? args.src : args.out;
  const Tensor& device = uploads ? args.out : args.src;
  const cudaStream_t stream = StreamOf(context);

  const bool needs_packing = !host.IsContiguous();
  const bool waits = !args.non_blocking || needs_packing;
  cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
  CheckCuda(cudaStreamIsCapturing(stream, &capture), "reading the stream's state");
  Require(!waits || capture == cudaStreamCaptureStatusNone,
          "a captured copy cannot wait: set non_blocking and pass a contiguous CPU tensor, got ",
          host.shape(), " with strides ", host.strides());
  std::vector<char> packed(needs_packing ? BytesOf(host) : 0);
  const Tensor near = PackedLike(host, needs_packing ? packed.data() : host.data(), host.device());

  const bool needs_kernel =
      !device.IsContiguous() || device.shape() != host.shape() || device.dtype() != host.dtype();
  const Scratch scratch(context, needs_kernel ? BytesOf(host) : 0);
  const Tensor far =
      PackedLike(host, needs_kernel ? scratch.data() : device.data(), context.device);

  if (uploads) {
    if (needs_packing) Repack(near, host);
    CheckCuda(
        cudaMemcpyAsync(far.data(), near.data(), BytesOf(host), cudaMemcpyHostToDevice, stream),
        "copying to the device");
    if (needs_kernel) Run<ConvertElements>(context, {far, device});
  } else {
    if (needs_kernel) Run<ConvertElements>(context, {device, far});
    CheckCuda(
        cudaMemcpyAsync(near.data(), far.data(), BytesOf(host), cudaMemcpyDeviceToHost, stream),
        "copying from the device");
  }
  if (waits) GpuRuntime::Synchronize(stream);
  if (!uploads && needs_packing) Repack(host, near);
  return true;
}

INFINI_OPS_GPU_KERNEL(Copy, CopyAcrossTheBus, Level::kPortable, kElementTypes);

}  // namespace
}  // namespace infini::ops::gpu
