#include "harvest/manager/profile.h"

#include <sys/wait.h>

#include <cmath>

#include "base/error.h"
#include "base/system.h"
#include "base/system_files.h"
#include "harvest/client/describe.h"
#include "harvest/client/recorder.h"
#include "harvest/manager/keepers.h"
#include "harvest/manager/memory.h"
#include "harvest/manager/processes.h"

namespace millrace::harvest {

ProfileRun profile_command(Store& store, const Command& command, const std::string& device,
                           std::uint64_t steps, double limit_s) {
  StageInfo stage{};
  try {
    stage = describe_stage({.device = device, .latency_budget_s = INFINITY});
  } catch (const std::invalid_argument& error) {
    throw InputError("--device: {}", error.what());
  }
  Recorder recorder(stage);
  Board& board = *recorder.board();
  const std::string device_id = board.info.device_id.str();
  if (device_id.empty()) throw InputError("--device: the CUDA driver does not show {}", device);
  recorder.apply({.kind = Mark::Kind::kOpenEnded, .label = recorder.label("profile")});

  Launch launch;
  launch.task.command = command;
  launch.task.status.run = board.info.id.str();
  launch.folder = store.directory() / "profiling" / board.info.id.str();
  launch.alone = true;
  const pid_t keeper = start_keeper(launch);
  const std::optional<Lease> lease = offer_slot(recorder.board(), 0, launch, keeper);
  Slot& slot = board.slots[0];
  ProfileRun run;
  for (const double until_s = monotonic_seconds() + limit_s; waitpid(keeper, nullptr, WNOHANG) == 0;
       usleep(10'000)) {
    const std::vector<pid_t> processes = descendants(keeper);
    run.host_memory_bytes = std::max(run.host_memory_bytes, resident_bytes(processes));
    if (board.info.kind == DeviceKind::kCuda) {
      const double bytes = read_gpu_memory(device_id).value_or(MemoryReading{}).bytes_of(processes);
      run.profile.memory_bytes = std::max(run.profile.memory_bytes, bytes);
    }
    if (slot.order == Order::kRun && (slot.steps >= steps || monotonic_seconds() > until_s)) {
      slot.order = Order::kCancel;
      board.wake(kOrders);
    }
  }
  const Outcome outcome =
      read_outcome(launch.folder).value_or(Outcome{.result = "failed", .reason = "was lost"});
  const std::string output = read_system_file(launch.folder / "log");
  fs::remove_all(launch.folder);
  if (outcome.result == "failed" || outcome.result == "killed") {
    constexpr std::size_t kShown = 4000;
    throw Error("the task {}\n{}", outcome.reason,
                output.substr(output.size() - std::min(output.size(), kShown)));
  }
  if (board.info.kind == DeviceKind::kCpu) run.profile.memory_bytes = run.host_memory_bytes;
  run.profile.step_s = outcome.step_s;
  run.steps = outcome.steps;
  store.save_profile(command, run.profile);
  return run;
}

}  // namespace millrace::harvest
