#include "base/budget.h"

#include <unistd.h>

#include <ctime>
#include <fstream>

#include "base/units.h"

namespace millrace {
namespace {

constexpr unsigned kCallsPerMeasurement = 64;
constexpr double kWeighingIntervalS = 0.01;

thread_local Budget* current_budget = nullptr;

double thread_seconds() {
  timespec now{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return static_cast<double>(now.tv_sec) + 1e-9 * static_cast<double>(now.tv_nsec);
}

// Returns 0 on a system without /proc.
std::uint64_t resident_bytes() {
  std::uint64_t mapped = 0;
  std::uint64_t resident = 0;
  std::ifstream("/proc/self/statm") >> mapped >> resident;
  return resident * sysconf(_SC_PAGESIZE);
}

}  // namespace

Budget::Budget(Limits limits)
    : limits_(std::move(limits)),
      outer_(std::exchange(current_budget, this)),
      start_s_(thread_seconds()),
      start_bytes_(limits_.bytes > 0 ? resident_bytes() : 0) {}

Budget::~Budget() { current_budget = outer_; }

void Budget::check() {
  Budget* budget = current_budget;
  if (budget == nullptr) return;
  if (budget->excess_.empty() && ++budget->calls_ % kCallsPerMeasurement == 0) budget->measure();
  if (!budget->excess_.empty()) throw OverBudget("{}", budget->excess_);
}

void Budget::check_now() {
  if (current_budget != nullptr) current_budget->measure();
  check();
}

void Budget::measure() {
  const double spent_s = thread_seconds() - start_s_;
  if (limits_.unwanted && limits_.unwanted()) excess_ = "its client has left";
  if (spent_s > limits_.seconds)
    excess_ = std::format("it takes more than the limit of {} s", limits_.seconds);
  if (limits_.bytes == 0 || spent_s < weighed_s_ + kWeighingIntervalS) return;
  weighed_s_ = spent_s;
  if (resident_bytes() > start_bytes_ + limits_.bytes)
    excess_ = std::format("it takes more than the limit of {} of memory",
                          format_bytes(static_cast<double>(limits_.bytes)));
}

}  // namespace millrace
