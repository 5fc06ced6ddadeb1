#pragma once

// cuBLASLt's functions. It is loaded on first use and never linked.

#include <cublasLt.h>
#include <dlfcn.h>

namespace infini::ops::gpu {

struct LtLibrary {
  explicit LtLibrary(void* opened) : handle(opened) {}

  template <typename Function>
  Function* Find(const char* name) {
    void* const found = is_complete ? dlsym(handle, name) : nullptr;
    is_complete = found != nullptr;
    return reinterpret_cast<Function*>(found);
  }

  void* handle;
  bool is_complete = handle != nullptr;

  // NOLINTBEGIN(bugprone-macro-parentheses): it expands to a declaration.
#define INFINI_OPS_IMPORT(name) \
  decltype(cublasLt##name)* name = Find<decltype(cublasLt##name)>("cublasLt" #name)
  // NOLINTEND(bugprone-macro-parentheses)
  INFINI_OPS_IMPORT(Create);
  INFINI_OPS_IMPORT(GetStatusString);
  INFINI_OPS_IMPORT(GetVersion);
  INFINI_OPS_IMPORT(Matmul);
  INFINI_OPS_IMPORT(MatmulAlgoGetHeuristic);
  INFINI_OPS_IMPORT(MatmulDescInit_internal);
  INFINI_OPS_IMPORT(MatmulDescSetAttribute);
  INFINI_OPS_IMPORT(MatmulPreferenceInit_internal);
  INFINI_OPS_IMPORT(MatmulPreferenceSetAttribute);
  INFINI_OPS_IMPORT(MatrixLayoutInit_internal);
  INFINI_OPS_IMPORT(MatrixLayoutSetAttribute);
#undef INFINI_OPS_IMPORT
};

const LtLibrary& Lt();

// Whether `Lt()` is complete. The first time that it is not, this warns.
bool HasCublasLt();

}  // namespace infini::ops::gpu
