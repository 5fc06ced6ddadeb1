#pragma once

// Takes each state through the chunks of its sequence. A task is 64 or 128 rows of one head's
// state.
//
//   warp 0            fetches the chunks into a ring
//   other warpgroups  one or two consumers, each with 64 of the rows: see `state_rows.cuh`

#include "gpu/base/sm90/bulk_copy.cuh"
#include "gpu/recurrent/sm90/state_rows.cuh"

namespace infini::ops::gpu::chunked {

inline constexpr int kStages = 3;

template <typename T>
struct CarryParams {
  CUtensorMap q_map, v_map;
  recurrent::DeltaRule<T> rule;
  Prepared<T> prepared;
  RankedView<void, 4> states;
  bool has_float_states;
  int consumers;
  Divisor parts, heads;  // A head's rows are in `parts` tasks.
  int64_t tasks;
};

template <typename T>
struct CarryShared {
  Stage<T> stages[kStages];
  OutputBuffer buffers[kMaxConsumers * kConsumerRows / kWarpRows];
  RingBarriers<kStages> ring;
};

struct CarryTask {
  recurrent::Sequence sequence;
  int64_t head;
  int row, length;
};

// Calls `body` for the block's tasks whose sequences are long enough. Whole warps call.
template <typename T, typename Body>
__device__ __forceinline__ void ForEachTask(const CarryParams<T>& params, Body body) {
#pragma unroll 1
  for (int64_t task = blockIdx.x; task < params.tasks; task += gridDim.x) {
    int64_t index = task;
    const int row = static_cast<int>(params.parts.Split(index)) * params.consumers * kConsumerRows;
    const int64_t head = params.heads.Split(index);
    const recurrent::Sequence sequence = params.rule.batch.Resolve(index);
    const int length = Uniform(static_cast<int>(sequence.length));
    if (length >= kLeastTokens) body(CarryTask{sequence, head, row, length});
  }
}

template <typename T>
__device__ __forceinline__ void Produce(const CarryParams<T>& params, CarryShared<T>& shared) {
  constexpr auto kPolicy = CachePolicy::kEvictNormal;
  const recurrent::DeltaRule<T>& rule = params.rule;
  const uint32_t bytes =
      sizeof(Stage<T>) - (kMaxConsumers - params.consumers) * sizeof(Stage<T>::v[0]);
  RingCursor cursor;
  ForEachTask(params, [&](const CarryTask& task) {
    const int head = static_cast<int>(task.head), key_head = head / static_cast<int>(rule.group);
    int64_t slot = Chunks::FirstSlot(task.sequence.first, task.sequence.index);
    for (int done = 0; done < task.length; done += kChunkTokens, ++slot, cursor.Advance(kStages)) {
      shared.ring.empty[cursor.stage].Wait(cursor.parity ^ 1);
      if (ElectOne()) {
        Stage<T>& stage = shared.stages[cursor.stage];
        Mbarrier& full = shared.ring.full[cursor.stage];
        const int token = static_cast<int>(task.sequence.first) + done;
        full.ArriveExpectTx(bytes);
        BulkLoad(SharedAddress(&stage.k), params.prepared.keys + slot * rule.key_heads + key_head,
                 sizeof(stage.k), full, kPolicy);
        BulkLoad(SharedAddress(&stage.head), params.prepared.heads + slot * rule.heads + head,
                 sizeof(stage.head), full, kPolicy);
        for (int box = 0; box < KeyTile<T>::kBoxes; ++box) {
          TmaLoad(SharedAddress(stage.q.rows[box]), params.q_map, full, box * kSwizzleColumns<T>,
                  key_head, token, kPolicy);
        }
        for (int consumer = 0; consumer < params.consumers; ++consumer) {
          TmaLoad(SharedAddress(&stage.v[consumer]), params.v_map, full,
                  task.row + consumer * kConsumerRows, head, token, kPolicy);
        }
      }
      __syncwarp();
    }
  });
}

template <typename T>
__device__ __forceinline__ void Consume(const CarryParams<T>& params, CarryShared<T>& shared,
                                        int warp) {
  RingCursor cursor;
  ForEachTask(params, [&](const CarryTask& task) {
    const recurrent::Sequence& sequence = task.sequence;
    StateRows<T> rows(params.rule, task.head, task.row, warp, shared.buffers[warp]);
    if (!sequence.has_initial_state) {
      rows.Clear();
    } else if (params.has_float_states) {
      rows.template Load<float>(params.states, sequence.state);
    } else {
      rows.template Load<T>(params.states, sequence.state);
    }
#pragma unroll 1
    for (int done = 0; done < task.length; done += kChunkTokens, cursor.Advance(kStages)) {
      shared.ring.full[cursor.stage].Wait(cursor.parity);
      rows.Advance(shared.stages[cursor.stage], sequence.first + done,
                   min(task.length - done, kChunkTokens));
      shared.ring.empty[cursor.stage].Arrive();
    }
    if (params.has_float_states) {
      rows.template Store<float>(params.states, sequence.state);
    } else {
      rows.template Store<T>(params.states, sequence.state);
    }
  });
}

template <typename T>
__global__ void __launch_bounds__((1 + kMaxConsumers) * kWarpgroupThreads, 1)
    CarryStatesKernel(const __grid_constant__ CarryParams<T> params) {
  constexpr int kProducerRegisters = 40, kConsumerRegisters = 232;
  constexpr int kWarpgroupWarps = kWarpgroupThreads / kWarpSize;
  static_assert(sizeof(CarryShared<T>) <= 227 * 1024);

  extern __shared__ __align__(1024) char chunked_shared[];
  auto& shared = *reinterpret_cast<CarryShared<T>*>(chunked_shared);
  if (threadIdx.x == 0) {
    for (int stage = 0; stage < kStages; ++stage) {
      shared.ring.full[stage].Init(1);
      shared.ring.empty[stage].Init(params.consumers * kWarpgroupThreads);
    }
    FenceMbarrierInit();
    PrefetchTensorMap(params.q_map);
    PrefetchTensorMap(params.v_map);
  }
  __syncthreads();
  AllowNextKernel();
  WaitForPreviousKernel();
  const int warp = UniformWarpIndex();
  if (warp < kWarpgroupWarps) {
    SetMaxNRegDec<kProducerRegisters>();
    if (warp == 0) Produce(params, shared);
  } else {
    SetMaxNRegInc<kConsumerRegisters>();
    Consume(params, shared, warp - kWarpgroupWarps);
  }
}

}  // namespace infini::ops::gpu::chunked
