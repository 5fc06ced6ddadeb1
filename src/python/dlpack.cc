#include "python/dlpack.h"

#include "core/check.h"

namespace nb = nanobind;

namespace infini::ops::python {

Tensor ViewOfCapsule(nb::handle capsule, bool read_only) {
  if (PyCapsule_IsValid(capsule.ptr(), "dltensor") != 0) {
    const void* managed = PyCapsule_GetPointer(capsule.ptr(), "dltensor");
    return ViewOf(static_cast<const DLManagedTensor*>(managed)->dl_tensor, read_only);
  }
  const auto* managed = static_cast<const DLManagedTensorVersioned*>(
      PyCapsule_GetPointer(capsule.ptr(), "dltensor_versioned"));
  if (managed == nullptr) throw nb::python_error();
  Require(managed->version.major == DLPACK_MAJOR_VERSION, "its DLPack version must be ",
          DLPACK_MAJOR_VERSION, ", got ", managed->version.major);
  // Writing to a copy would be lost without a word.
  constexpr std::uint64_t kUnwritable =
      DLPACK_FLAG_BITMASK_READ_ONLY | DLPACK_FLAG_BITMASK_IS_COPIED;
  return ViewOf(managed->dl_tensor, read_only || (managed->flags & kUnwritable) != 0);
}

const DLPackExchangeAPI* ExchangeApiOf(nb::handle type) {
  constexpr const char* kCapsuleName = "dlpack_exchange_api";
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), kCapsuleName) == 0) return nullptr;
  const auto* api =
      static_cast<const DLPackExchangeAPI*>(PyCapsule_GetPointer(capsule.ptr(), kCapsuleName));
  const bool is_usable = api->header.version.major == DLPACK_MAJOR_VERSION &&
                         api->dltensor_from_py_object_no_sync != nullptr;
  return is_usable ? api : nullptr;
}

}  // namespace infini::ops::python
