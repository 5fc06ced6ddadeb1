// glibc's checked longjmp refuses to change stacks.
#undef _FORTIFY_SOURCE

#include "emulator/simt.h"

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>
#include <vector>

namespace infini::emulator {

Position position;

namespace {

constexpr std::size_t kStackBytes = 128 * 1024;
// Each stack is this much shorter than the one before, so that their tops share no cache set.
constexpr std::size_t kStackStagger = 1088;

// A few seconds' worth, counted in turns so that it is the same on every machine.
constexpr std::uint64_t kMostTurnsPerLaunch = 50'000'000;

enum class State { kRunnable, kAtExchange, kAtBarrier, kExited };

struct Fiber {
  jmp_buf registers;
  std::unique_ptr<char[]> stack;
  Dim3 thread_index;
  State state = State::kExited;
  std::uint64_t offered = 0;
};

std::mutex machine_mutex;
std::array<Fiber, kMaxThreadsPerBlock> fibers;
Fiber* running = nullptr;
jmp_buf scheduler_registers;
const std::function<void()>* running_kernel = nullptr;
std::array<std::uint64_t, kWarpSize> exchanged;
int barrier_votes = 0;
std::uint64_t turns = 0;

// Fibers switch by `_longjmp`, since `swapcontext` makes a system call each time.
[[gnu::noinline]] void Suspend(State state) {
  running->state = state;
  if (_setjmp(running->registers) == 0) _longjmp(scheduler_registers, 1);
}

void FiberMain() {
  while (true) {
    (*running_kernel)();
    Suspend(State::kExited);
  }
}

[[gnu::noinline]] void Resume(Fiber& fiber) {
  running = &fiber;
  ++turns;
  if (_setjmp(scheduler_registers) != 0) return;
  if (fiber.stack) _longjmp(fiber.registers, 1);

  fiber.stack.reset(new char[kStackBytes]);
  ucontext_t start;
  getcontext(&start);
  start.uc_stack.ss_sp = fiber.stack.get();
  start.uc_stack.ss_size = kStackBytes - (running - fibers.data()) % 64 * kStackStagger;
  makecontext(&start, FiberMain, 0);
  setcontext(&start);
}

// Runs a warp until every lane has exited or waits at the block's barrier. Running one warp as far
// as it can go is the order in which a missing barrier shows.
void RunWarp(Fiber* lanes, int lane_count) {
  const auto any_lane = [&](State state) {
    return std::any_of(lanes, lanes + lane_count, [&](Fiber& lane) { return lane.state == state; });
  };
  while (true) {
    for (int lane = 0; lane < lane_count; ++lane) {
      if (lanes[lane].state == State::kExited) continue;
      position.thread_index = lanes[lane].thread_index;
      position.lane = lane;
      Resume(lanes[lane]);
    }
    if (!any_lane(State::kAtExchange)) return;
    if (any_lane(State::kAtBarrier)) {
      for (Fiber& fiber : fibers) fiber.stack.reset();
      throw std::runtime_error("emulator: in a warp of " + std::to_string(kWarpSize) +
                               " lanes, some wait at a shuffle and others at __syncthreads");
    }
    for (int lane = 0; lane < kWarpSize; ++lane) {
      const bool live = lane < lane_count && lanes[lane].state == State::kAtExchange;
      exchanged[lane] = live ? lanes[lane].offered : ~std::uint64_t{0};
    }
  }
}

void RunBlock(int thread_count, bool last_warp_first) {
  for (int thread = 0; thread < thread_count; ++thread) fibers[thread].state = State::kRunnable;
  const int warp_count = (thread_count + kWarpSize - 1) / kWarpSize;
  for (bool waiting = true; waiting;) {
    for (int i = 0; i < warp_count; ++i) {
      const int first = (last_warp_first ? warp_count - 1 - i : i) * kWarpSize;
      RunWarp(&fibers[first], std::min(kWarpSize, thread_count - first));
    }
    waiting = false;
    barrier_votes = 0;
    for (int thread = 0; thread < thread_count; ++thread) {
      if (fibers[thread].state != State::kAtBarrier) continue;
      waiting = true;
      barrier_votes += static_cast<int>(fibers[thread].offered);
    }
  }
}

std::uint64_t Volume(Dim3 size) { return std::uint64_t{size.x} * size.y * size.z; }

Dim3 Unflatten(std::uint64_t index, Dim3 size) {
  return {static_cast<unsigned>(index % size.x), static_cast<unsigned>(index / size.x % size.y),
          static_cast<unsigned>(index / size.x / size.y)};
}

std::string ToString(Dim3 size) {
  return std::to_string(size.x) + "x" + std::to_string(size.y) + "x" + std::to_string(size.z);
}

}  // namespace

void RunGrid(Dim3 grid_size, Dim3 block_size, void* dynamic_shared, std::size_t shared_bytes,
             const std::function<void()>& kernel) {
  if (Volume(grid_size) == 0 || grid_size.x > 0x7fffffff || grid_size.y > 0xffff ||
      grid_size.z > 0xffff || Volume(block_size) == 0 || Volume(block_size) > kMaxThreadsPerBlock ||
      shared_bytes > kMaxDynamicSharedBytes) {
    throw std::runtime_error("emulator: cannot launch " + ToString(grid_size) + " blocks of " +
                             ToString(block_size) + " threads with " +
                             std::to_string(shared_bytes) + " bytes of shared memory");
  }
  const std::lock_guard lock(machine_mutex);
  running_kernel = &kernel;
  position.grid_size = grid_size;
  position.block_size = block_size;
  const int thread_count = static_cast<int>(Volume(block_size));
  for (int thread = 0; thread < thread_count; ++thread) {
    fibers[thread].thread_index = Unflatten(thread, block_size);
  }
  turns = 0;
  for (std::uint64_t block = 0; block < Volume(grid_size); ++block) {
    position.block_index = Unflatten(block, grid_size);
    std::memset(dynamic_shared, 0xff, shared_bytes);
    RunBlock(thread_count, block % 2 == 1);
    if (turns / (block + 1) * Volume(grid_size) > kMostTurnsPerLaunch) {
      throw std::runtime_error("too much work for the emulator: " + ToString(grid_size) +
                               " blocks");
    }
  }
}

int SynchronizeBlock(bool vote) {
  running->offered = vote ? 1 : 0;
  Suspend(State::kAtBarrier);
  return barrier_votes;
}

const std::uint64_t* ExchangeInWarp(std::uint64_t bits) {
  running->offered = bits;
  Suspend(State::kAtExchange);
  return exchanged.data();
}

}  // namespace infini::emulator
