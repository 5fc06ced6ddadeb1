#include "core/torch_plugin.h"

#include <dlfcn.h>
#include <link.h>

#include <atomic>
#include <climits>
#include <cstdlib>
#include <fstream>
#include <mutex>
#include <string_view>

#include "core/check.h"

namespace infini::ops {
namespace {

constexpr std::string_view kRebuild =
    "run `python -m infini.ops build-torch`, or build with -DWITH_TORCH=ON";

std::atomic<std::string (*)()> preparation;

std::string FolderOf(std::string_view path) {
  const std::size_t slash = path.rfind('/');
  return slash == std::string_view::npos ? "." : std::string(path.substr(0, slash));
}

// The rest of the file's first line that starts with `prefix`; empty if there is none.
std::string LineAfter(const std::string& path, std::string_view prefix) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with(prefix)) return line.substr(prefix.size());
  }
  return {};
}

// Found while the library loads: it may be a relative path, and the process may later move.
const std::string kOwnFolder = []() noexcept -> std::string {
  Dl_info info;
  if (dladdr(&preparation, &info) == 0) return ".";
  char resolved[PATH_MAX];
  return FolderOf(realpath(info.dli_fname, resolved) != nullptr ? resolved : info.dli_fname);
}();

// The folder of the torch that this process has loaded; empty if it has none.
std::string LoadedTorch() {
  void* library = dlopen("libc10.so", RTLD_LAZY | RTLD_NOLOAD);
  if (library == nullptr) return {};
  const link_map* map = nullptr;
  const bool found = dlinfo(library, RTLD_DI_LINKMAP, &map) == 0;
  std::string folder = found ? FolderOf(map->l_name) + "/.." : "";
  dlclose(library);
  return folder;
}

// From a file, as no symbol of a torch that may have another ABI is safe to call.
std::string VersionOf(const std::string& torch_folder) {
  const std::string quoted = LineAfter(torch_folder + "/version.py", "__version__ = ");
  if (quoted.size() > 2) return quoted.substr(1, quoted.size() - 2);
  return LineAfter(torch_folder + "/build-version", "");  // Where the libtorch archives have it.
}

std::string Load(const std::string& record, const std::string& built_for) {
  const std::string loaded = LoadedTorch();
  const std::string folder = loaded.empty() ? LineAfter(record, "directory=") : loaded;
  const std::string version = VersionOf(folder);
  if (version != built_for) {
    const std::string found = version.empty() ? Join({"there is no torch in ", folder})
                                              : Join({"the one here is ", version});
    return Join({"the PyTorch backend was built for torch ", built_for, ", but ", found,
                 "; install that version, or ", kRebuild});
  }
  // As `import torch` does: MKL and the CUDA libraries expect their symbols to be global.
  if (loaded.empty())
    dlopen((folder + "/lib/libtorch_global_deps.so").c_str(), RTLD_LAZY | RTLD_GLOBAL);
  // The plug-in's own run path leads to the torch it was built with, which need not be this copy.
  if (dlopen((folder + "/lib/libtorch.so").c_str(), RTLD_NOW) == nullptr ||
      dlopen((kOwnFolder + "/libinfiniops_torch.so").c_str(), RTLD_NOW) == nullptr) {
    return Join({"the PyTorch backend does not load with the torch in ", folder, "; ", kRebuild,
                 " (the loader said: ", dlerror(), ")"});
  }
  return {};
}

}  // namespace

std::string LoadTorchPlugin() {
  static std::atomic<bool> is_loaded = false;
  if (is_loaded.load(std::memory_order_acquire)) return {};

  // A failure is not remembered: the user may mend it while the process lives.
  const std::string record = kOwnFolder + "/torch_backend.txt";
  const std::string built_for = LineAfter(record, "version=");
  if (built_for.empty()) {
    return Join({"the PyTorch backend is not built; with torch installed, ", kRebuild});
  }
  if (const auto prepare = preparation.load()) {
    if (std::string problem = prepare(); !problem.empty()) return problem;
  }
  static std::mutex mutex;
  const std::lock_guard<std::mutex> lock(mutex);
  std::string problem = is_loaded ? "" : Load(record, built_for);
  is_loaded.store(problem.empty(), std::memory_order_release);
  return problem;
}

void SetTorchPreparation(std::string (*prepare)()) { preparation = prepare; }

}  // namespace infini::ops
