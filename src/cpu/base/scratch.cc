#include "cpu/base/scratch.h"

#include <sys/mman.h>

#include <new>

namespace infini::ops::cpu::scratch_detail {
namespace {

constexpr size_t kAlignment = 64;
constexpr size_t kArenaBytes = size_t{16} << 20;

void* Allocate(size_t size_bytes) {
  return ::operator new (size_bytes, std::align_val_t{kAlignment});
}

void Free(void* data) { ::operator delete (data, std::align_val_t{kAlignment}); }

// For what the arena cannot hold. The C library maps a large block anew for each call, and its
// faults in small pages can take longer than the work. Huge pages are only a hint.
void* AllocateLarge(size_t size_bytes) {
  constexpr size_t kHugePageBytes = size_t{2} << 20;
  auto* const data = static_cast<char*>(Allocate(size_bytes));
  const size_t skipped = -reinterpret_cast<uintptr_t>(data) % kHugePageBytes;
  if (size_bytes >= kArenaBytes) {
    madvise(data + skipped, (size_bytes - skipped) / kHugePageBytes * kHugePageBytes,
            MADV_HUGEPAGE);
  }
  return data;
}

// A stack: local variables are released in the reverse of the order they were made in.
struct Arena {
  char* base = static_cast<char*>(Allocate(kArenaBytes));
  size_t used = 0;

  ~Arena() { Free(base); }
};

Arena& ThreadArena() {
  thread_local Arena arena;
  return arena;
}

}  // namespace

void* Acquire(size_t size_bytes) {
  Arena& arena = ThreadArena();
  if (size_bytes >= kArenaBytes - arena.used) return AllocateLarge(size_bytes);
  char* data = arena.base + arena.used;
  arena.used += (size_bytes + kAlignment - 1) / kAlignment * kAlignment;
  return data;
}

void Release(void* data) {
  Arena& arena = ThreadArena();
  const size_t offset = reinterpret_cast<uintptr_t>(data) - reinterpret_cast<uintptr_t>(arena.base);
  if (offset < kArenaBytes) {
    arena.used = offset;
  } else {
    Free(data);
  }
}

}  // namespace infini::ops::cpu::scratch_detail
