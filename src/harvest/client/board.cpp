#include "harvest/client/board.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <climits>
#include <cmath>
#include <cstdlib>

#include "base/error.h"

namespace millrace::harvest {
namespace {

// With the board's size sealed, no process can make the stage's mapping fault.
constexpr int kSeals = F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL;
constexpr double kLeastDrainS = 0.001;
constexpr double kLeastOverdueS = 0.1;
// A bubble that has no forecast, such as the first with its label, is not overdue before this time.
constexpr double kUnforeseenS = 2;
// How much longer an overdue bubble is trusted to last, as a share of its age.
constexpr double kOverdueShare = 0.25;
constexpr double kJoinedGapS = 0.001;  // Steps closer than this are one span of the timeline.

}  // namespace

bool Board::announce(std::uint32_t reasons) {
  ++signal;
  return (awaited & reasons) != 0;
}

void Board::wake(std::uint32_t reasons) {
  if (!announce(reasons)) return;
  awaited &= ~reasons;
  ++signal;  // This second change stops a waiter whose reasons were just cleared from falling asleep.

  syscall(SYS_futex, &signal, FUTEX_WAKE_BITSET, INT_MAX, nullptr, nullptr, reasons);
}

void Board::wait(std::uint32_t seen, std::uint32_t reasons, double until_s) {
  const timespec until{static_cast<time_t>(until_s), static_cast<long>(std::fmod(until_s, 1) * 1e9)};
  awaited |= reasons;
  syscall(SYS_futex, &signal, FUTEX_WAIT_BITSET, seen, &until, nullptr, reasons);
}

Terms Board::terms() const {
  return {.preemptive = info.kind == DeviceKind::kCpu,
          .latency_budget_s = info.latency_budget_s,
          .longest_s = longest_s};
}

std::optional<Offer> Board::offer(double now_s) const {
  const Bubble now = bubble.load();
  if (!now.open || now.withheld || held || suspended) return std::nullopt;
  if (!now.open_ended && now_s >= overdue_s(now))
    return Offer{.open_ended = terms().preemptive, .remaining_s = kOverdueShare * (now_s - now.start_s)};
  if (now.open_ended) return Offer{.open_ended = true, .remaining_s = kIdleShare * (now_s - now.start_s)};
  return Offer{.remaining_s = now.deadline_s - now_s};
}

double Board::overdue_s(const Bubble& now) const {
  const double forecast_s = now.deadline_s - now.start_s;
  return now.start_s +
         std::max({2 * forecast_s, 1.5 * longest_s, forecast_s > 0 ? kLeastOverdueS : kUnforeseenS});
}

Need Board::gated_need() const {
  return {.step_s = info.kind == DeviceKind::kCpu ? 0 : std::max(drain_s.load(), kLeastDrainS)};
}

std::optional<int> Board::next_in_turn(double now_s) const {
  const std::optional<Offer> offered = offer(now_s);
  if (!offered) return std::nullopt;
  std::array<Candidate, kSlots> candidates;
  std::size_t count = 0;
  for (int at = 0; at < kSlots; ++at) {
    const Slot& slot = slots[at];
    if (!slot.occupied() || slot.order != Order::kRun) continue;
    const Phase phase = slot.phase;
    if (slot.gated) {
      candidates[count++] = {at, slot.rank, gated_need()};
    } else if (phase >= Phase::kCreated && phase <= Phase::kRunning) {
      candidates[count++] = {at, slot.rank, slot.need.load()};
    }
  }
  return choose(terms(), *offered, std::span(candidates).first(count));
}

void Board::record_work(Slot& slot, double start_s, double end_s, double in_bubbles_s) {
  slot.worked_s += in_bubbles_s;
  harvested_s += in_bubbles_s;
  Span span = current_work.load();
  if (span.owner != slot.task || start_s - span.end_s > kJoinedGapS) {
    if (span.end_s > 0) past_work.store(span);
    span = {.start_s = start_s, .owner = slot.task};
  }
  span.end_s = end_s;
  current_work.store(span);
}

void Board::release_turn_of(int slot) {
  for (int holder : {slot + 1, -slot - 1}) turn.compare_exchange_strong(holder, 0);
}

const char* Board::state_of(int slot) const {
  const Phase phase = slots[slot].phase;
  const bool working = std::abs(turn) == slot + 1 && bubble.load().open;
  if (slots[slot].gated) return working ? "running" : "paused";
  if (phase <= Phase::kCreating) return "submitted";
  if (phase == Phase::kCreated) return "created";
  return phase == Phase::kRunning && working ? "running" : "paused";
}

SharedBoard::SharedBoard() : file_(memfd_create("millrace-board", MFD_CLOEXEC | MFD_ALLOW_SEALING)) {
  if (!file_ || ftruncate(file_.get(), sizeof(Board)) != 0 || fcntl(file_.get(), F_ADD_SEALS, kSeals) != 0) {
    throw Error("cannot make shared memory: {}", std::strerror(errno));
  }
  map();
  board_->version = kBoardVersion;
}

SharedBoard::SharedBoard(Descriptor file) : file_(std::move(file)) {
  if (!is_board(file_.get()))
    throw Error("the stage, the task and the manager are not one version of Millrace");
  map();
}

SharedBoard::~SharedBoard() { munmap(board_, sizeof(Board)); }

bool SharedBoard::is_board(int file) {
  struct stat status{};
  std::uint64_t version = 0;
  return fstat(file, &status) == 0 && status.st_size == sizeof(Board) &&
         (fcntl(file, F_GET_SEALS) & kSeals) == kSeals &&
         pread(file, &version, sizeof version, 0) == sizeof version && version == kBoardVersion;
}

void SharedBoard::map() {
  void* memory =
      mmap(nullptr, sizeof(Board), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, file_.get(), 0);
  if (memory == MAP_FAILED) throw Error("cannot map shared memory: {}", std::strerror(errno));
  board_ = static_cast<Board*>(memory);
}

double queued_seconds(const Descriptor& schedstat) {
  char text[96] = {};
  if (pread(schedstat.get(), text, sizeof text - 1, 0) <= 0) return 0;
  const char* second_field = std::strchr(text, ' ');
  return second_field == nullptr ? 0 : static_cast<double>(std::strtoull(second_field, nullptr, 10)) * 1e-9;
}

}  // namespace millrace::harvest
