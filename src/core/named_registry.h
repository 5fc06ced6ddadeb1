#pragma once

#include <map>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

namespace infini::ops {

// One `T` per name, made on first request. Names come from code, never from users' data, so the
// registry is bounded. It is never destroyed: calls may still run while the process exits.
template <typename T>
class NamedRegistry {
 public:
  static NamedRegistry& Instance() {
    static auto* const kInstance = new NamedRegistry;
    return *kInstance;
  }

  template <typename... Args>
  T& FindOrMake(std::string_view name, const Args&... args) {
    const std::lock_guard<std::mutex> lock(mutex_);
    return entries_.try_emplace(std::string(name), args...).first->second;
  }

  std::vector<T*> All() {
    const std::lock_guard<std::mutex> lock(mutex_);
    std::vector<T*> all;
    all.reserve(entries_.size());
    for (auto& entry : entries_) all.push_back(&entry.second);
    return all;
  }

 private:
  std::mutex mutex_;
  std::map<std::string, T> entries_;
};

}  // namespace infini::ops
