#pragma once

#include <stdexcept>
#include <string>

namespace infini::ops {

/// What every failing call throws. Bad arguments are refused before anything is written.
class Error : public std::runtime_error {
 public:
  enum class Kind {
    kArgument,      ///< A shape, value, device or overlap is wrong.
    kArgumentType,  ///< A dtype is wrong, or the arguments match no signature.
    kBadIndex,      ///< An id, position, slot, page or length is out of range.
    kUnsupported,   ///< No implementation in this build takes the call.
    kOutOfMemory,   ///< Scratch memory could not be allocated.
    kBackend,       ///< A driver or a library that we call failed.
  };

  Error(Kind kind, const std::string& message);
  ~Error() override;

  Kind kind() const { return kind_; }

 private:
  Kind kind_;
};

}  // namespace infini::ops
