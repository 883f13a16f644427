#include "harvest/client/cuda.h"

#include <array>

#include "base/error.h"
#include "harvest/client/library.h"

namespace millrace::harvest::cuda {
namespace {

using Uuid = std::array<unsigned char, 16>;

constexpr unsigned kDrainLimitMs = 10'000;

struct CheckpointArguments {
  unsigned timeout_ms = 0;  // Only the call that locks a process uses this timeout.
  unsigned reserved = 0;
  std::array<std::uint64_t, 7> more{};
};

struct Driver {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  LibraryCall<unsigned> init{library, "cuInit"};
  LibraryCall<int*, int> device{library, "cuDeviceGet"};
  LibraryCall<Uuid*, int> uuid{library, "cuDeviceGetUuid"};
  LibraryCall<Uuid*, int> instance_uuid{library, "cuDeviceGetUuid_v2"};
  LibraryCall<void*, int*> is_capturing{library, "cuStreamIsCapturing"};
  LibraryCall<void*, void (*)(void*), void*> launch{library, "cuLaunchHostFunc"};
  LibraryCall<void**> current_context{library, "cuCtxGetCurrent"};
  LibraryCall<void*> set_context{library, "cuCtxSetCurrent"};
  LibraryCall<int, unsigned*, int*> primary_state{library, "cuDevicePrimaryCtxGetState"};
  LibraryCall<void**, int> retain_primary{library, "cuDevicePrimaryCtxRetain"};
  LibraryCall<> synchronize{library, "cuCtxSynchronize"};
  LibraryCall<void*> push_context{library, "cuCtxPushCurrent_v2"};
  LibraryCall<void**> pop_context{library, "cuCtxPopCurrent_v2"};
  LibraryCall<int> release_primary{library, "cuDevicePrimaryCtxRelease_v2"};
  LibraryCall<int, CheckpointArguments*> lock{library, "cuCheckpointProcessLock"};
  LibraryCall<int, CheckpointArguments*> checkpoint{library, "cuCheckpointProcessCheckpoint"};
  LibraryCall<int, CheckpointArguments*> restore{library, "cuCheckpointProcessRestore"};
  LibraryCall<int, CheckpointArguments*> unlock{library, "cuCheckpointProcessUnlock"};
};

const Driver& driver() {
  static const Driver instance;
  return instance;
}

// Makes the primary context current. A task whose other threads launch the work has no context on this
// thread. The task sees one GPU, so that GPU is device 0.
bool adopt_primary_context() {
  int device = 0;
  unsigned flags = 0;
  int active = 0;
  void* context = nullptr;
  return driver().device(&device, 0) == 0 && driver().primary_state(device, &flags, &active) == 0 &&
         active != 0 && driver().retain_primary(&context, device) == 0 && driver().set_context(context) == 0;
}

// Makes a GPU's primary context current for a scope. The default stream is that of the thread's current
// context, which may otherwise be another GPU's.
class OnDevice {
 public:
  explicit OnDevice(int ordinal) {
    void* context = nullptr;
    pushed_ = driver().device(&device_, ordinal) == 0 && driver().retain_primary(&context, device_) == 0 &&
              driver().push_context(context) == 0;
  }
  OnDevice(const OnDevice&) = delete;
  ~OnDevice() {
    void* context = nullptr;
    if (pushed_ && driver().pop_context(&context) == 0) driver().release_primary(device_);
  }

 private:
  int device_ = 0;
  bool pushed_ = false;
};

bool call_for_all(const LibraryCall<int, CheckpointArguments*>& call, std::span<const int> processes,
                  unsigned timeout_ms = 0) {
  bool succeeded = true;
  for (const int process : processes) {
    CheckpointArguments arguments{timeout_ms};
    succeeded &= call(process, &arguments) == 0;
  }
  return succeeded;
}

}  // namespace

bool move_to_host(std::span<const int> processes) {
  if (processes.empty()) return true;
  if (driver().init(0) != 0) return false;
  if (call_for_all(driver().lock, processes, kDrainLimitMs) && call_for_all(driver().checkpoint, processes))
    return true;
  call_for_all(driver().restore, processes);
  call_for_all(driver().unlock, processes);
  return false;
}

bool move_to_device(std::span<const int> processes) {
  return call_for_all(driver().restore, processes) && call_for_all(driver().unlock, processes);
}

std::optional<std::string> device_uuid(int ordinal) {
  int device = 0;
  Uuid bytes{};
  if (driver().init(0) != 0 || driver().device(&device, ordinal) != 0 || driver().uuid(&bytes, device) != 0) {
    return std::nullopt;
  }
  const Uuid whole_gpu = bytes;
  driver().instance_uuid(&bytes, device);
  std::string text = bytes == whole_gpu ? "GPU" : "MIG";
  for (int i = 0; i < 16; ++i) {
    text += std::format("{}{:02x}", i == 0 || i == 4 || i == 6 || i == 8 || i == 10 ? "-" : "", bytes[i]);
  }
  return text;
}

bool is_capturing(int ordinal, void* stream) {
  const OnDevice current(ordinal);
  int capturing = 0;
  return driver().is_capturing(stream, &capturing) == 0 && capturing != 0;
}

bool launch_host_function(int ordinal, void* stream, void (*function)(void*), void* argument) {
  const OnDevice current(ordinal);
  return driver().launch(stream, function, argument) == 0;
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
