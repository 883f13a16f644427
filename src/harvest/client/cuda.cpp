#include "harvest/client/cuda.h"

#include <array>

#include "base/error.h"
#include "harvest/client/library.h"

namespace millrace::harvest::cuda {
namespace {

using Uuid = std::array<unsigned char, 16>;

struct Driver {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  LibraryCall<unsigned> init{library, "cuInit"};
  LibraryCall<int*, int> device{library, "cuDeviceGet"};
  LibraryCall<Uuid*, int> uuid{library, "cuDeviceGetUuid"};
  LibraryCall<void*, int*> is_capturing{library, "cuStreamIsCapturing"};
  LibraryCall<void*, void (*)(void*), void*> launch{library, "cuLaunchHostFunc"};
  LibraryCall<void**> current_context{library, "cuCtxGetCurrent"};
  LibraryCall<void*> set_context{library, "cuCtxSetCurrent"};
  LibraryCall<int, unsigned*, int*> primary_state{library, "cuDevicePrimaryCtxGetState"};
  LibraryCall<void**, int> retain_primary{library, "cuDevicePrimaryCtxRetain"};
  LibraryCall<> synchronize{library, "cuCtxSynchronize"};
};

const Driver& driver() {
  static const Driver instance;
  return instance;
}

// A task whose other threads launch the work has no context on this one. It sees one GPU, so it is device 0.
bool adopt_primary_context() {
  int device = 0;
  unsigned flags = 0;
  int active = 0;
  void* context = nullptr;
  return driver().device(&device, 0) == 0 && driver().primary_state(device, &flags, &active) == 0 &&
         active != 0 && driver().retain_primary(&context, device) == 0 && driver().set_context(context) == 0;
}

}  // namespace

std::optional<std::string> device_uuid(int ordinal) {
  int device = 0;
  Uuid bytes{};
  if (driver().init(0) != 0 || driver().device(&device, ordinal) != 0 || driver().uuid(&bytes, device) != 0) {
    return std::nullopt;
  }
  std::string text = "GPU";
  for (int i = 0; i < 16; ++i) {
    text += std::format("{}{:02x}", i == 0 || i == 4 || i == 6 || i == 8 || i == 10 ? "-" : "", bytes[i]);
  }
  return text;
}

Launch launch_host_function(void* stream, void (*function)(void*), void* argument) {
  int capturing = 0;
  if (driver().is_capturing(stream, &capturing) != 0) return Launch::kFailed;
  if (capturing != 0) return Launch::kCapturing;
  return driver().launch(stream, function, argument) == 0 ? Launch::kQueued : Launch::kFailed;
}

void synchronize() {
  void* context = nullptr;
  if (driver().current_context(&context) != 0) return;
  if (context == nullptr && !adopt_primary_context()) return;
  if (const int status = driver().synchronize(); status != 0) {
    throw Error("the task's GPU work failed with CUDA error {}", status);
  }
}

}  // namespace millrace::harvest::cuda
