#pragma once

// Keeps a call's arguments alive while a GPU may still use them.
//
// A framework reuses a dropped tensor's memory at once, which is safe only for work on the stream
// that it runs on itself. It knows nothing of our work on another stream, or on its pinned memory.
// Both functions need the GIL.

#include <nanobind/nanobind.h>

#include <memory>
#include <vector>

#include "core/platform.h"

namespace infini::ops::python {

// Holds `objects` until `stream` has reached `mark`. The driver bounds a stream's queue, and so the
// number of calls that are held.
void HoldUntil(std::unique_ptr<StreamMark> mark, Device device, void* stream,
               std::vector<nanobind::object> objects);

// Lets go of the arguments of the calls that have finished. It never waits.
void ReleaseFinished();

}  // namespace infini::ops::python
