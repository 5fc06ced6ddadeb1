#include "python/gil.h"

#include <unistd.h>

namespace infini::ops::python {
namespace {

// Before 3.14, an exiting interpreter ends a thread that asks for the GIL by unwinding its stack.
// That aborts the process at the first `noexcept` frame, and frees Python objects without the GIL.
// So the thread stops here until the process is gone, as it does in later versions.
[[gnu::noinline]] void TakeGilBack(PyThreadState* thread) {
  struct SleepIfUnwound {
    ~SleepIfUnwound() {
      if (has_returned) return;
      for (;;) pause();
    }

    bool has_returned = false;
  } guard;
  PyEval_RestoreThread(thread);
  guard.has_returned = true;
}

}  // namespace

GilReleased::~GilReleased() { TakeGilBack(thread_); }

}  // namespace infini::ops::python
