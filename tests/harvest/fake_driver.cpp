// Stands in for libcuda.so.1 and libnvidia-ml.so.1: one GPU, with one stream whose "kernels" are sleeps on a
// thread. Its memory is the files in $FAKE_GPU: "total", and one for each process, named by its id, in bytes.
// Processes whose kernels run at once share its time equally. A checkpoint takes $FAKE_CHECKPOINT_S.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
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
constexpr int kInvalidContext = 201;
constexpr int kIllegalAddress = 700;
constexpr double kSliceS = 0.001;

double now_s() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}
void sleep_s(double seconds) { std::this_thread::sleep_for(std::chrono::duration<double>(seconds)); }

// Runs a slice of this process's kernel. Returns its length, and how many processes had a kernel running.
std::pair<double, int> take_slice() {
  using Table = std::array<std::atomic<double>, 1024>;  // By process: until when its kernel is known to run.
  static Table& busy_until_s = *[] {
    const int file =
        open((std::string(std::getenv("FAKE_GPU")) + "/../slices").c_str(), O_RDWR | O_CREAT, 0600);
    if (ftruncate(file, sizeof(Table)) != 0) std::abort();
    return static_cast<Table*>(mmap(nullptr, sizeof(Table), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
  }();
  const double start_s = now_s();
  busy_until_s[getpid() % busy_until_s.size()] = start_s + 3 * kSliceS;
  const auto running = std::ranges::count_if(busy_until_s, [&](double until_s) { return until_s > start_s; });
  sleep_s(kSliceS);
  return {now_s() - start_s, running};
}

std::atomic<double> lost_s;  // By this process's kernels, to those of others.

void compute(double seconds) {
  while (seconds > 0) {
    const auto [slice_s, running] = take_slice();
    seconds -= slice_s / running;
    lost_s += slice_s - slice_s / running;
  }
}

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
std::atomic<int> primary_users, capturing, faulted, host_functions;
thread_local std::vector<void*> contexts;  // The current one last.

// As the CUDA runtime does on a thread's first call.
void use_primary_context() {
  if (!contexts.empty()) return;
  ++primary_users;
  contexts.push_back(&stream);
}

std::vector<std::function<void()>> graph;

void enqueue(std::function<void()> work) {
  if (capturing == 0) return stream.add(std::move(work));
  graph.push_back(std::move(work));
}

// A checkpoint hides the process's file, if $FAKE_GPU/../checkpoints exists.
int move_memory(int process, bool to_host) {
  if (const char* delay_s = std::getenv("FAKE_CHECKPOINT_S")) sleep_s(std::stod(delay_s));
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
  use_primary_context();
  enqueue([seconds] { compute(seconds); });
}
// As NCCL receives: it spins until its peer sends, and then needs the GPU to copy what has come.
void fake_receive(double wait_s, double copy_s) {
  use_primary_context();
  enqueue([=] {
    for (const double until_s = now_s() + wait_s; now_s() < until_s;) take_slice();
    compute(copy_s);
  });
}
double fake_lost_s() { return lost_s; }
int fake_host_functions() { return host_functions; }
void fake_capture(int on) { capturing = on; }
void fake_replay() {
  for (const auto& work : graph) stream.add(work);
}
void fake_fault() {
  use_primary_context();
  faulted = 1;
}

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
  if (contexts.empty()) return kInvalidContext;
  if (faulted != 0) return kIllegalAddress;
  ++host_functions;
  enqueue([=] { function(argument); });
  return 0;
}
int cuCtxGetCurrent(void** context) {
  *context = contexts.empty() ? nullptr : contexts.back();
  return 0;
}
int cuCtxSetCurrent(void* context) {
  contexts = {context};
  return 0;
}
int cuCtxPushCurrent_v2(void* context) {
  contexts.push_back(context);
  return 0;
}
int cuCtxPopCurrent_v2(void** context) {
  if (contexts.empty()) return kInvalidContext;
  *context = contexts.back();
  contexts.pop_back();
  return 0;
}
int cuDevicePrimaryCtxGetState(int /*device*/, unsigned* /*flags*/, int* active) {
  *active = primary_users > 0 ? 1 : 0;
  return 0;
}
int cuDevicePrimaryCtxRetain(void** context, int /*device*/) {
  ++primary_users;
  *context = &stream;
  return 0;
}
int cuDevicePrimaryCtxRelease_v2(int /*device*/) { return primary_users-- > 0 ? 0 : kInvalidContext; }
int cuCtxSynchronize() {
  if (contexts.empty()) return kInvalidContext;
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
