#pragma once

#include <Python.h>

namespace infini::ops::python {

// Lets other Python threads run during its life. Unlike nanobind's guard, it is safe in a daemon
// thread while the interpreter exits.
class GilReleased {
 public:
  GilReleased() : thread_(PyEval_SaveThread()) {}
  ~GilReleased();
  GilReleased(const GilReleased&) = delete;
  GilReleased& operator=(const GilReleased&) = delete;

 private:
  PyThreadState* thread_;
};

}  // namespace infini::ops::python
