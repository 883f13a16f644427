// What a bubble mark costs a stage, and how soon after it a waiting task starts. latency.py drives it.
//
//   harvest_latency stage FILE DEVICE BUBBLES     prints the measurements as JSON
//   harvest_latency task FILE
#include <algorithm>
#include <atomic>
#include <cstdio>

#include "base/system.h"
#include "mapped.h"
#include "millrace/stage.h"
#include "millrace/task.h"

namespace millrace::benchmark {
namespace {

constexpr double kBubbleS = 0.003;
constexpr double kComputeS = 0.002;

// When the first step since the stage cleared it began.
using FirstStep = std::atomic<double>;

class Probe : public harvest::IterativeTask {
 public:
  explicit Probe(FirstStep& first_step_s) : first_step_s_(first_step_s) {}

  bool step() override {
    const double now_s = monotonic_seconds();
    if (first_step_s_ == 0) first_step_s_ = now_s;
    sleep_until(now_s + 0.0005);
    return true;
  }

 private:
  FirstStep& first_step_s_;
};

std::string percentiles(std::vector<double> seconds) {
  std::ranges::sort(seconds);
  return std::format(R"({{"p50": {}, "p99": {}}})", seconds[seconds.size() / 2],
                     seconds[seconds.size() * 99 / 100]);
}

void run_stage(FirstStep& first_step_s, const std::string& device, std::size_t bubbles) {
  harvest::Stage stage({.device = device, .slowdown_budget = 1});
  std::vector<double> begin_s, end_s, start_s;
  for (std::size_t tries = 0; begin_s.size() < bubbles; ++tries) {
    if (start_s.empty() && tries > 2000) throw Error("the task never started");
    first_step_s = 0;
    const double before_s = monotonic_seconds();
    stage.begin_bubble("wait");
    const double begun_s = monotonic_seconds();
    sleep_until(begun_s + kBubbleS);
    const double ending_s = monotonic_seconds();
    stage.end_bubble();
    const double ended_s = monotonic_seconds();
    // Once the task has started, a bubble that it misses counts at its full length.
    if (first_step_s > 0 || !start_s.empty()) {
      begin_s.push_back(begun_s - before_s);
      end_s.push_back(ended_s - ending_s);
      start_s.push_back((first_step_s > 0 ? first_step_s.load() : ended_s) - before_s);
    }
    sleep_until(ended_s + kComputeS);
  }
  std::puts(std::format(R"({{"begin_s": {}, "end_s": {}, "start_s": {}}})", percentiles(begin_s),
                        percentiles(end_s), percentiles(start_s))
                .c_str());
}

}  // namespace
}  // namespace millrace::benchmark

int main(int argc, char** argv) {
  using namespace millrace::benchmark;
  const std::vector<std::string> words(argv + 1, argv + argc);
  auto& first_step_s = mapped<FirstStep>(words.at(1));
  if (words.at(0) == "stage") {
    run_stage(first_step_s, words.at(2), std::stoul(words.at(3)));
    return 0;
  }
  Probe probe(first_step_s);
  return millrace::harvest::run(probe) ? 0 : 1;
}
