#pragma once

#include <gmock/gmock.h>

#include <string>

#include "infini/ops/error.h"

namespace infini::ops {

// Matches a callable that throws an `Error` of this kind whose message holds `text`.
inline auto Fails(Error::Kind kind, const std::string& text) {
  return testing::Throws<Error>(
      testing::AllOf(testing::Property(&Error::kind, kind),
                     testing::Property(&Error::what, testing::HasSubstr(text))));
}

}  // namespace infini::ops
