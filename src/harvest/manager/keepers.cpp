#include "harvest/manager/keepers.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/prctl.h>

#include <csignal>

#include "base/error.h"
#include "base/log.h"
#include "base/system.h"
#include "harvest/manager/keeper.h"

namespace millrace::harvest {
namespace {

constexpr int kLockDescriptor = kBoardDescriptor + 1;
constexpr int kListenerDescriptor = kBoardDescriptor + 2;

Descriptor lock_folder(const fs::path& folder) {
  Descriptor file(open((folder / "keeper.lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600));
  return file && flock(file.get(), LOCK_EX | LOCK_NB) == 0 ? std::move(file) : Descriptor();
}

// Closes everything of the manager's: its socket, lock and terminal must not be held for as long as a task is
// parked.
void keep_only(int lock, int listener, const fs::path& log) {
  const int high_lock = fcntl(lock, F_DUPFD, kListenerDescriptor + 1);
  const int high_listener = fcntl(listener, F_DUPFD, kListenerDescriptor + 1);
  dup3(high_lock, kLockDescriptor, O_CLOEXEC);
  dup3(high_listener, kListenerDescriptor, O_CLOEXEC);
  const int output = open(log.c_str(), O_WRONLY | O_CREAT | O_APPEND, 0600);
  for (int file = 0; file <= kBoardDescriptor; ++file) dup2(output, file);
  std::vector<int> open_files;
  for (const auto& entry : fs::directory_iterator("/proc/self/fd"))
    open_files.push_back(std::stoi(entry.path().filename()));
  for (const int file : open_files) {
    if (file > kListenerDescriptor) close(file);
  }
}

[[noreturn]] void become_keeper(const Launch& launch, int lock, int listener) {
  try {
    prctl(PR_SET_NAME, "millrace-keeper");
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    setsid();
    keep_only(lock, listener, launch.folder / "log");
    write_file(launch.folder / "outcome.json", encode(keep(launch, Descriptor(kListenerDescriptor))), 0600);
  } catch (const std::exception& error) {
    log::error("task {}: {}", launch.task.id, error.what());
  }
  _exit(0);
}

bool is_held(const Slot& slot) { return slot.occupied() && kill(slot.keeper, 0) == 0; }

}  // namespace

pid_t start_keeper(const Launch& launch) {
  fs::create_directories(launch.folder);
  const Descriptor lock = lock_folder(launch.folder);
  if (!lock) throw Error("cannot lock {}: {}", launch.folder.string(), std::strerror(errno));
  fs::remove(launch.folder / "outcome.json");
  const Descriptor listener = listen_in(launch.folder);
  const pid_t keeper = fork();
  if (keeper == 0) become_keeper(launch, lock.get(), listener.get());
  if (keeper < 0) throw Error("cannot start a process: {}", std::strerror(errno));
  return keeper;
}

std::optional<int> choose_slot(const Board& board, pid_t keeper, const std::vector<int>& reserved) {
  std::optional<int> empty;
  for (int at = kSlots - 1; at >= 0; --at) {
    const Slot& slot = board.slots[at];
    if (is_held(slot) && slot.keeper == keeper && !slot.moved) return at;
    if (!is_held(slot) && std::ranges::count(reserved, at) == 0) empty = at;
  }
  return empty;
}

std::optional<Lease> offer_slot(const SharedBoard& board, int slot, const Launch& launch, pid_t keeper) {
  Lease lease{slot, connect_in(launch.folder)};
  if (!lease.link) return std::nullopt;
  Slot& shared = board->slots[slot];
  if (!is_held(shared)) {
    board->release_turn_of(slot);
    std::memset(static_cast<void*>(&shared), 0, sizeof shared);
    shared.task = launch.task.id;
    shared.name.assign(launch.task.spec.name);
    shared.imperative = launch.task.spec.imperative;
    shared.grace_s = launch.grace_s;
    shared.keeper = keeper;
    shared.steps = launch.task.status.steps;
    shared.heartbeat_s = monotonic_seconds();
    shared.phase = Phase::kStarting;
  }
  shared.offered = true;
  if (!send_message(lease.link, Message::kAttach, board.file())) return std::nullopt;
  return lease;
}

void tell_keeper(const fs::path& folder, Message message) { send_message(connect_in(folder), message); }

bool keeper_is_alive(const fs::path& folder) { return !lock_folder(folder) && errno == EWOULDBLOCK; }

std::optional<Outcome> read_outcome(const fs::path& folder) {
  const fs::path path = folder / "outcome.json";
  try {
    return decode<Outcome>(read_text(path), path.string());
  } catch (const InputError&) {
    return std::nullopt;
  }
}

}  // namespace millrace::harvest
