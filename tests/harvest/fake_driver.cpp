// Stands in for libcuda.so.1 and libnvidia-ml.so.1: one GPU, with one stream whose "kernels" are sleeps on a
// thread. Its memory is the files in $FAKE_GPU: "total", and one for each process, named by its id, in bytes.
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <csignal>
#include <cstring>
#include <deque>
#include <filesystem>
#include <fstream>
#include <functional>
#include <map>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

namespace {

constexpr int kInvalid = 1;
constexpr int kIllegalAddress = 700;

class Stream {
 public:
  void add(std::function<void()> work) {
    const std::scoped_lock lock(mutex_);
    if (!std::exchange(started_, true)) std::thread([this] { serve(); }).detach();
    queue_.push_back(std::move(work));
    changed_.notify_all();
  }

  void drain() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return queue_.empty(); });
  }

 private:
  void serve() {
    for (std::unique_lock lock(mutex_);;) {
      changed_.wait(lock, [&] { return !queue_.empty(); });
      const std::function<void()> work = queue_.front();
      lock.unlock();
      work();
      lock.lock();
      queue_.pop_front();
      changed_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> queue_;
  bool started_ = false;
};

Stream& stream = *new Stream;  // Never destroyed, as its thread runs to the end.
std::atomic<int> has_context, capturing, faulted;

std::vector<std::function<void()>> graph;

void enqueue(std::function<void()> work) {
  if (capturing == 0) return stream.add(std::move(work));
  graph.push_back(std::move(work));
}

// A checkpoint hides the process's file, if $FAKE_GPU/../checkpoints exists.
int move_memory(int process, bool to_host) {
  const std::filesystem::path gpu = std::getenv("FAKE_GPU");
  const std::filesystem::path paths[] = {gpu / std::to_string(process),
                                         gpu / "../checkpoints" / std::to_string(process)};
  return std::rename(paths[to_host ? 0 : 1].c_str(), paths[to_host ? 1 : 0].c_str()) == 0 ? 0 : kInvalid;
}

unsigned long long read_bytes(const std::string& name) {
  unsigned long long bytes = 0;
  std::ifstream(std::filesystem::path(std::getenv("FAKE_GPU")) / name) >> bytes;
  return bytes;
}

std::map<unsigned, unsigned long long> memory_by_process() {
  std::map<unsigned, unsigned long long> found;
  for (const auto& entry : std::filesystem::directory_iterator(std::getenv("FAKE_GPU"))) {
    const std::string name = entry.path().filename();
    if (name != "total" && kill(std::stoi(name), 0) == 0) found[std::stoi(name)] = read_bytes(name);
  }
  return found;
}

struct Process {
  unsigned pid;
  unsigned long long used;
  unsigned gpu_instance, compute_instance;
};

}  // namespace

extern "C" {

void fake_kernel(double seconds) {
  has_context = 1;
  enqueue([seconds] { std::this_thread::sleep_for(std::chrono::duration<double>(seconds)); });
}
void fake_capture(int on) { capturing = on; }
void fake_replay() {
  for (const auto& work : graph) stream.add(work);
}
void fake_fault() { faulted = has_context = 1; }

int cuInit(unsigned /*flags*/) { return 0; }
int cuDeviceGet(int* device, int ordinal) { return (*device = ordinal) == 0 ? 0 : kInvalid; }
int cuDeviceGetUuid(unsigned char* uuid, int /*device*/) {
  for (int i = 0; i < 16; ++i) uuid[i] = 0x11 * i;
  return 0;
}
int cuDeviceGetUuid_v2(unsigned char* uuid, int device) {
  cuDeviceGetUuid(uuid, device);
  if (std::getenv("FAKE_MIG") != nullptr) uuid[0] = 0xab;
  return 0;
}
int cuCheckpointProcessLock(int /*process*/, void* /*arguments*/) { return 0; }
int cuCheckpointProcessCheckpoint(int process, void* /*arguments*/) { return move_memory(process, true); }
int cuCheckpointProcessRestore(int process, void* /*arguments*/) { return move_memory(process, false); }
int cuCheckpointProcessUnlock(int /*process*/, void* /*arguments*/) { return 0; }
int cuStreamIsCapturing(void* /*stream*/, int* status) {
  *status = capturing;
  return 0;
}
int cuLaunchHostFunc(void* /*stream*/, void (*function)(void*), void* argument) {
  if (faulted != 0) return kIllegalAddress;
  enqueue([=] { function(argument); });
  return 0;
}
int cuCtxGetCurrent(void** context) {
  *context = has_context != 0 ? &stream : nullptr;
  return 0;
}
int cuCtxSynchronize() {
  stream.drain();
  return faulted != 0 ? kIllegalAddress : 0;
}

int nvmlInit_v2() { return 0; }
int nvmlDeviceGetHandleByUUID(const char* uuid, void** device) {
  *device = &stream;
  return std::strcmp(uuid, "GPU-00112233-4455-6677-8899-aabbccddeeff") == 0 ? 0 : kInvalid;
}
int nvmlDeviceGetMemoryInfo(void* /*device*/, unsigned long long* total_free_used) {
  unsigned long long used = 0;
  for (const auto& [pid, bytes] : memory_by_process()) used += bytes;
  total_free_used[0] = read_bytes("total");
  total_free_used[1] = total_free_used[0] - used;
  total_free_used[2] = used;
  return 0;
}
int nvmlDeviceGetComputeRunningProcesses_v3(void* /*device*/, unsigned* count, Process* processes) {
  *count = 0;
  for (const auto& [pid, bytes] : memory_by_process()) processes[(*count)++] = {pid, bytes, 0, 0};
  return 0;
}
}
