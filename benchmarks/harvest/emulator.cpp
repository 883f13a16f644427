// A four-stage 1F1B pipeline and its side tasks on EMULATED devices, as real processes. emulated.py drives
// it.
//
//   harvest_emulator pipeline FILE POLICY FORWARD_S BACKWARD_S MICRO_BATCHES STEPS MEMORY_GB_OF_EACH_STAGE...
//   harvest_emulator task FILE POLICY STEP_S [STAGE [ALLOWANCE_S SLEEP_S]]
//
// POLICY is none, millrace, imperative, freeride or colocated.
#include <sys/prctl.h>
#include <sys/wait.h>

#include <array>
#include <atomic>
#include <csignal>
#include <cstdio>
#include <iostream>
#include <optional>

#include "base/random.h"
#include "base/system.h"
#include "mapped.h"
#include "millrace/stage.h"
#include "millrace/task.h"

namespace millrace::benchmark {
namespace {

constexpr int kStages = 4;
constexpr double kOptimizerS = 0.010;
constexpr double kFreeRidePollS = 0.010;
constexpr int kFreeRideSilentSteps = 2;

// Work holds a device's lock while it sleeps. The lock is first come, first served, and is a lease that runs
// out by itself: like a queued kernel, work goes on while its process is frozen.
struct Device {
  std::atomic<double> busy_until_s;
  std::atomic<double> bubble_s;
  std::atomic<double> filled_s;  // Side work inside bubbles.
  std::atomic<double> side_s;    // Side work begun so far.
  std::atomic<double> side_until_s;
  std::atomic<std::uint64_t> side_steps;
  std::atomic<int> side_tasks;
  std::atomic<double> reported_end_s;  // For FreeRide.

  // Returns when the work ends.
  double enqueue(double seconds) {
    const double now_s = monotonic_seconds();
    double before_s = busy_until_s;
    while (!busy_until_s.compare_exchange_weak(before_s, std::max(before_s, now_s) + seconds)) continue;
    return std::max(before_s, now_s) + seconds;
  }

  [[nodiscard]] double side_done_s(double now_s) const {
    return side_s - std::max(0.0, side_until_s - now_s);
  }
};

struct Machine {
  Device devices[kStages];
  std::atomic<double> start_s;
  std::atomic<double> end_s;
  std::atomic<double> ideal_s;
};

double jittered(double seconds, Random& random) { return seconds * (0.95 + 0.1 * random.uniform()); }

struct Job {
  std::string policy;
  double forward_s = 0;
  double backward_s = 0;
  int micro_batches = 0;
  int steps = 0;
};

// Sends never block. A message carries the time at which it would have been sent on an ideal machine, with no
// side work and no late wake-ups.
class Pipe {
 public:
  Pipe() { MILLRACE_CHECK(pipe(ends_) == 0); }
  void send(double ideal_s = 0) const { MILLRACE_CHECK(write(ends_[1], &ideal_s, sizeof ideal_s) > 0); }
  double receive() const {
    double ideal_s = 0;
    MILLRACE_CHECK(read(ends_[0], &ideal_s, sizeof ideal_s) > 0);
    return ideal_s;
  }

 private:
  int ends_[2] = {};
};

// Each is named for the stage that receives.
struct Links {
  std::array<Pipe, kStages> activations, gradients, drained, start;
  Pipe ready;
};

class PipelineStage {
 public:
  PipelineStage(const Job& job, int index, double memory_gb, Machine& machine, const Links& links)
      : job_(job),
        index_(index),
        machine_(machine),
        device_(machine.devices[index]),
        links_(links),
        random_(index) {
    if (job.policy != "millrace" && job.policy != "imperative") return;
    stage_.emplace(harvest::StageOptions{.index = index,
                                         .device = std::format("emulated:{}", index),
                                         .job = "emulated",
                                         .memory_bytes = static_cast<std::uint64_t>(memory_gb * (1 << 30)),
                                         .stage_count = kStages});
  }

  void run() {
    while (stage_ && !stage_->activity().connected) usleep(10'000);
    links_.ready.send();
    links_.start[index_].receive();
    for (step_ = 0; step_ < job_.steps; ++step_) train_step();
    if (index_ != 0) return;
    machine_.ideal_s = ideal_s_;
    machine_.end_s = monotonic_seconds();
  }

 private:
  void train_step() {
    const int count = job_.micro_batches;
    const int ahead = std::min(kStages - 1 - index_, count);
    for (int batch = 0; batch < count + ahead; ++batch) {
      if (batch < count) forward(batch);
      if (batch >= ahead) backward(batch - ahead);
    }
    // Every stage steps its optimizer once the first has finished.
    if (index_ == 0) {
      for (int later = 1; later < kStages; ++later) links_.drained[later].send(ideal_s_);
    } else {
      await(links_.drained[index_], "drain", index_ < kStages - 1 ? index_ * job_.backward_s : 0);
    }
    compute(kOptimizerS);
  }

  // The last argument of each wait is the ideal length of the bubble that FreeRide's hook reports there.
  void forward(int batch) {
    if (index_ > 0) {
      await(links_.activations[index_], std::format("await-activation#{}", batch),
            batch == 0 ? index_ * job_.forward_s : 0);
    }
    compute(job_.forward_s);
    if (index_ < kStages - 1) links_.activations[index_ + 1].send(ideal_s_);
  }

  void backward(int batch) {
    const int later = kStages - 1 - index_;
    if (later > 0) {
      const double ideal_s = batch == 0                            ? later * job_.backward_s
                             : batch >= job_.micro_batches - later ? job_.forward_s
                                                                   : 0;
      await(links_.gradients[index_], std::format("await-gradient#{}", batch), ideal_s);
    }
    compute(job_.backward_s);
    if (index_ > 0) links_.gradients[index_ - 1].send(ideal_s_);
  }

  void compute(double seconds) {
    seconds = jittered(seconds, random_);
    ideal_s_ += seconds;
    sleep_until(device_.enqueue(seconds));
  }

  void await(const Pipe& pipe, const std::string& label, double profiled_s) {
    const double start_s = monotonic_seconds();
    const double side_before_s = device_.side_done_s(start_s);
    if (stage_) stage_->begin_bubble(label);
    if (profiled_s > 0 && step_ >= kFreeRideSilentSteps) device_.reported_end_s = start_s + profiled_s;
    ideal_s_ = std::max(ideal_s_, pipe.receive());
    if (stage_) stage_->end_bubble();
    const double end_s = monotonic_seconds();
    device_.bubble_s += end_s - start_s;
    device_.filled_s += device_.side_done_s(end_s) - side_before_s;
  }

  const Job& job_;
  int index_;
  Machine& machine_;
  Device& device_;
  const Links& links_;
  Random random_;
  std::optional<harvest::Stage> stage_;
  int step_ = 0;
  double ideal_s_ = 0;
};

// Prints "ready", reads how many side tasks to wait for, and prints its measurements as JSON.
int run_pipeline(Machine& machine, const Job& job, const std::vector<std::string>& memory_gb) {
  const Links links;
  for (int index = 0; index < kStages; ++index) {
    if (fork() != 0) continue;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    PipelineStage(job, index, std::stod(memory_gb.at(index)), machine, links).run();
    _exit(0);
  }
  for (int index = 0; index < kStages; ++index) links.ready.receive();
  std::puts("ready");
  std::fflush(stdout);
  int tasks = 0;
  if (!(std::cin >> tasks)) return 1;
  const auto started = [&] {
    int count = 0;
    for (const Device& device : machine.devices) count += device.side_tasks;
    return count;
  };
  for (int tries = 0; job.policy != "imperative" && started() < tasks; ++tries, usleep(10'000)) {
    if (tries == 3000) throw Error("only {} of {} side tasks started", started(), tasks);
  }
  machine.start_s = monotonic_seconds();
  for (const Pipe& start : links.start) start.send();
  for (int status = 0; wait(&status) > 0;) MILLRACE_CHECK(status == 0);
  std::string stages;
  for (const Device& device : machine.devices) {
    stages += std::format(R"({}{{"bubble_s": {}, "filled_s": {}, "steps": {}, "tasks": {}}})",
                          stages.empty() ? "" : ", ", device.bubble_s.load(), device.filled_s.load(),
                          device.side_steps.load(), device.side_tasks.load());
  }
  std::puts(std::format(R"({{"seconds": {}, "ideal_s": {}, "stages": [{}]}})",
                        machine.end_s - machine.start_s, machine.ideal_s.load(), stages)
                .c_str());
  return 0;
}

class SideTask : public harvest::IterativeTask {
 public:
  SideTask(Machine& machine, int stage, double step_s)
      : machine_(machine), device_(machine.devices[stage]), step_s_(step_s), random_(kStages + stage) {}

  void create() override { ++device_.side_tasks; }

  bool step() override {
    const double seconds = jittered(step_s_, random_);
    const double end_s = device_.enqueue(seconds);
    if (end_s - seconds > monotonic_seconds()) sleep_until(end_s - seconds);
    device_.side_until_s = end_s;
    device_.side_s += seconds;
    sleep_until(end_s);
    if (machine_.end_s == 0) ++device_.side_steps;
    return machine_.end_s == 0;
  }

  // FreeRide's manager notices a reported bubble at its next poll, and the task then runs a step whenever its
  // allowance fits before the reported end, with a fixed sleep after each. Its RPCs cost nothing here.
  void run_as_freeride(double allowance_s, double sleep_s) {
    for (double poll_s = monotonic_seconds(); machine_.end_s == 0; sleep_until(poll_s)) {
      const double end_s = device_.reported_end_s;
      while (end_s - monotonic_seconds() > allowance_s && step()) sleep_until(monotonic_seconds() + sleep_s);
      poll_s += kFreeRidePollS * std::ceil((monotonic_seconds() - poll_s) / kFreeRidePollS);
    }
  }

 private:
  Machine& machine_;
  Device& device_;
  double step_s_;
  Random random_;
};

int run_task(Machine& machine, const std::vector<std::string>& words) {
  const std::string& policy = words.at(2);
  const std::string stage =
      words.size() > 4 ? words[4] : environment("MILLRACE_TASK_DEVICE").value().substr(9);
  SideTask task(machine, std::stoi(stage), std::stod(words.at(3)));
  if (policy == "millrace") return harvest::run(task) || machine.end_s > 0 ? 0 : 1;
  task.create();
  while (machine.start_s == 0) usleep(10'000);
  if (policy == "freeride") {
    task.run_as_freeride(std::stod(words.at(5)), std::stod(words.at(6)));
  } else {
    while (task.step()) continue;
  }
  return 0;
}

}  // namespace
}  // namespace millrace::benchmark

int main(int argc, char** argv) {
  using namespace millrace::benchmark;
  const std::vector<std::string> words(argv + 1, argv + argc);
  prctl(PR_SET_TIMERSLACK, 1);
  auto& machine = mapped<Machine>(words.at(1));
  if (words.at(0) == "task") return run_task(machine, words);
  const Job job{words.at(2), std::stod(words.at(3)), std::stod(words.at(4)), std::stoi(words.at(5)),
                std::stoi(words.at(6))};
  return run_pipeline(machine, job, {words.begin() + 7, words.end()});
}
