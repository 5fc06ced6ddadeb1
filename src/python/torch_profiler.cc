#include "python/torch_profiler.h"

namespace infini::ops::python {

bool IsTorchProfiling() {
  static PyObject* const kModuleName = PyUnicode_InternFromString("torch.autograd.profiler");
  // The flag that PyTorch keeps for the code it generates to make this same check.
  static PyObject* const kFlagName = PyUnicode_InternFromString("_is_profiler_enabled");
  static PyObject* const kModules = Py_NewRef(PyImport_GetModuleDict());
  static PyObject* globals = nullptr;
  if (globals == nullptr) {
    PyObject* const module = PyDict_GetItem(kModules, kModuleName);
    if (module == nullptr || !PyModule_Check(module)) return false;
    globals = Py_NewRef(PyModule_GetDict(module));
  }
  return PyDict_GetItem(globals, kFlagName) == Py_True;
}

}  // namespace infini::ops::python
