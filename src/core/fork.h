#pragma once

namespace infini::ops {

// Whether this process was forked and has not run `exec` since. There libgomp waits for ever for
// the parent's threads, so work must stay on the calling thread.
bool InForkedChild();

}  // namespace infini::ops
