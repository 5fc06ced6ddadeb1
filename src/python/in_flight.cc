#include "python/in_flight.h"

#include <deque>
#include <map>
#include <utility>

namespace infini::ops::python {
namespace {

struct HeldCall {
  std::unique_ptr<StreamMark> mark;
  std::vector<nanobind::object> objects;
};

// By device index and stream, oldest first. Never destroyed: Python and the driver go first.
auto& HeldCalls() {
  static auto* const kCalls = new std::map<std::pair<int, void*>, std::deque<HeldCall>>;
  return *kCalls;
}

}  // namespace

void HoldUntil(std::unique_ptr<StreamMark> mark, Device device, void* stream,
               std::vector<nanobind::object> objects) {
  HeldCalls()[{device.index(), stream}].push_back({std::move(mark), std::move(objects)});
}

void ReleaseFinished() {
  // Dropped only after the loop: that runs Python code, which may call an operator.
  std::vector<HeldCall> finished;
  auto& streams = HeldCalls();
  for (auto stream = streams.begin(); stream != streams.end();) {
    std::deque<HeldCall>& calls = stream->second;
    for (; !calls.empty() && calls.front().mark->IsReached(); calls.pop_front()) {
      finished.push_back(std::move(calls.front()));
    }
    stream = calls.empty() ? streams.erase(stream) : std::next(stream);
  }
}

}  // namespace infini::ops::python
