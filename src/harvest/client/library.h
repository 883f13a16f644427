#pragma once

#include <dlfcn.h>

namespace millrace::harvest {

// A function of one of NVIDIA's libraries, all of which return 0 for success. A missing one fails when
// called.
template <typename... Arguments>
class LibraryCall {
 public:
  static constexpr int kMissing = -1;

  LibraryCall(void* library, const char* name)
      : function_(library == nullptr ? nullptr : reinterpret_cast<Function>(dlsym(library, name))) {}

  int operator()(Arguments... arguments) const {
    return function_ == nullptr ? kMissing : function_(arguments...);
  }

 private:
  using Function = int (*)(Arguments...);
  Function function_;
};

}  // namespace millrace::harvest
