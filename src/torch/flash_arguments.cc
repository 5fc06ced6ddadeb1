#include "torch/flash_arguments.h"

#include <algorithm>
#include <cmath>

#include "core/views.h"
#include "torch/tensors.h"

namespace infini::ops::torch_backend {

bool FlashTakes(const Tensor& q, const Tensor& v) {
  const Tensor::Size head_dim = q.size(-1);
  return v.size(-1) == head_dim && head_dim % 8 == 0 && head_dim <= 256;
}

bool FlashTakesCache(const Tensor& cache, bool is_paged) {
  return CanShare(cache) && HasAlignedRows(cache, 16) && (!is_paged || cache.size(1) % 256 == 0);
}

at::Tensor BorrowRows(const Tensor& tensor) {
  if (CanShare(tensor) && HasAlignedRows(tensor, 16)) return Borrow(tensor);
  return Borrow(tensor).clone(c10::MemoryFormat::Contiguous);
}

std::optional<at::Tensor> BorrowInt32(const std::optional<Tensor>& tensor) {
  if (!tensor) return std::nullopt;
  return Borrow(*tensor).to(c10::kInt).contiguous();
}

double PositiveScale(std::optional<double> scale, at::Tensor& query) {
  if (!scale) return 1 / std::sqrt(static_cast<double>(query.size(-1)));
  if (*scale > 0) return *scale;
  query = query.mul(*scale < 0 ? -1 : 0);
  return *scale < 0 ? -*scale : 1;
}

std::int64_t WindowSide(const Scalar& side) {
  return side.real < 0 || side.real >= 0x1p30 ? -1 : side.integer;
}

VarlenInputs::VarlenInputs(const FlashAttnVarlenFunc::Args& args)
    : q(BorrowRows(args.q)),
      k(BorrowRows(args.k)),
      v(BorrowRows(args.v)),
      cu_seqlens_q(BorrowInt32(args.cu_seqlens_q).value_or(at::Tensor())),
      cu_seqlens_k(BorrowInt32(args.cu_seqlens_k).value_or(at::Tensor())),
      max_seqlen_q(std::min(args.max_seqlen_q, Dim(args.q, 0))),
      window_left(WindowSide(args.window_size[0])),
      window_right(WindowSide(args.window_size[1])),
      scale(PositiveScale(args.softmax_scale, q)) {
  // Told 1, the kernel takes it that every sequence has exactly one query, and lays the
  // log-sum-exp out differently.
  if (q.size(0) != cu_seqlens_q.size(0) - 1 || args.softmax_lse) {
    max_seqlen_q = std::max<std::int64_t>(max_seqlen_q, 2);
  }
  // Ours is a hint, but the kernel drops a window that reaches it. So give a true bound there.
  const std::int64_t capacity =
      args.block_table ? Dim(*args.block_table, 1) * k.size(1) : k.size(0);
  const bool has_window = window_left >= 0 || window_right >= 0;
  max_seqlen_k = has_window ? std::max(capacity, max_seqlen_q)
                            : std::max<std::int64_t>(std::min(args.max_seqlen_k, capacity), 1);
}

}  // namespace infini::ops::torch_backend
