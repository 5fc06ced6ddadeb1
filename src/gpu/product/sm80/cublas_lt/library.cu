#include "gpu/product/sm80/cublas_lt/library.h"

#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <string>
#include <vector>

#include "core/check.h"
#include "core/platform.h"

namespace infini::ops::gpu {
namespace {

std::string FileName() { return Join({"libcublasLt.so.", CUBLAS_VER_MAJOR}); }

std::string FileOf(const void* symbol) {
  Dl_info info{};
  return dladdr(symbol, &info) != 0 ? info.dli_fname : "";
}

// pip's comes before the system's because a PyTorch imported later will share it.
std::vector<std::string> Folders() {
  // <packages>/infini/ops/lib/libinfiniops.so
  const std::string self = FileOf(reinterpret_cast<void*>(&FileOf));
  const std::string pip = self.substr(0, self.rfind('/')) + "/../../../nvidia/";
  std::vector<std::string> folders{Join({pip, "cu", CUBLAS_VER_MAJOR, "/lib/"}),
                                   pip + "cublas/lib/",
                                   /*the loader's own search:*/ ""};
  if (const char* toolkit = std::getenv("CUDA_HOME")) folders.push_back(Join({toolkit, "/lib64/"}));
  folders.emplace_back(INFINI_OPS_CUDA_LIBRARY_DIR "/");  // Of the toolkit that built this.
  folders.emplace_back("/usr/local/cuda/lib64/");
  return folders;
}

void* Open() {
  if (void* loaded = dlopen(FileName().c_str(), RTLD_NOW | RTLD_NOLOAD)) return loaded;
  for (const std::string& folder : Folders()) {
    if (void* opened = dlopen((folder + FileName()).c_str(), RTLD_NOW)) return opened;
  }
  return nullptr;
}

std::string Describe() {
  if (Lt().is_complete) return FileOf(reinterpret_cast<void*>(Lt().Create));
  return Join({"found no usable ", FileName(),
               ", so products of many rows are far slower: install it, or set CUDA_HOME"});
}

[[maybe_unused]] const bool kRegistered = RegisterLibrary({"cuBLASLt", Describe});

}  // namespace

const LtLibrary& Lt() {
  static const LtLibrary library(Open());
  return library;
}

bool HasCublasLt() {
  if (Lt().is_complete) return true;
  static std::once_flag warned;
  std::call_once(warned, [] { std::fprintf(stderr, "infiniops: %s\n", Describe().c_str()); });
  return false;
}

}  // namespace infini::ops::gpu
