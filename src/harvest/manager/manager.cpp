#include "harvest/manager/manager.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/file.h>
#include <sys/signalfd.h>

#include <csignal>

#include "base/error.h"
#include "base/log.h"
#include "base/system.h"
#include "harvest/client/link.h"

namespace millrace::harvest {
namespace {

constexpr int kTickMs = 100;
constexpr int kSyncTimeoutMs = 5000;
constexpr double kProgressS = 2;
constexpr double kStageRecordS = 20;

Descriptor catch_signals() {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int number : {SIGINT, SIGTERM, SIGHUP, SIGCHLD}) sigaddset(&signals, number);
  sigprocmask(SIG_BLOCK, &signals, nullptr);
  // A parent that ignores SIGCHLD would have the kernel reap the keepers.
  std::signal(SIGCHLD, SIG_DFL);
  return Descriptor(signalfd(-1, &signals, SFD_CLOEXEC | SFD_NONBLOCK));
}

Descriptor lock_directory(const fs::path& directory) {
  Descriptor lock(open((directory / "manager.lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600));
  // A manager that was killed a moment ago may not have released the lock yet.
  for (int tries = 0; flock(lock.get(), LOCK_EX | LOCK_NB) != 0; ++tries) {
    if (errno != EWOULDBLOCK) throw Error("cannot lock {}: {}", directory.string(), std::strerror(errno));
    if (tries == 50) throw Error("a harvest manager is already running for {}", directory.string());
    usleep(20'000);
  }
  return lock;
}

// The event loop of this host's harvest manager. It takes signals, stages and commands, and ticks the
// Dispatcher, which places the tasks.
class Manager {
 public:
  Manager(Store& store, const ManagerOptions& options)
      : lock_(lock_directory(store.directory())),
        listener_(listen_in(store.directory())),
        dispatcher_(store, options) {}

  void run() {
    while (!stopping_ || dispatcher_.has_running_tasks()) {
      listen();
      try {
        work();
        trouble_.clear();
      } catch (const std::exception& error) {
        // The manager goes on after an error such as a full disk, since the limits on running tasks must
        // still be enforced.
        if (std::exchange(trouble_, error.what()) != error.what()) log::error("{}", trouble_);
      }
      for (const Descriptor& asker : askers_) send_message(asker, Message::kDone);
      askers_.clear();
    }
    dispatcher_.write_store(true);
  }

 private:
  struct Connection {
    Descriptor socket;
    AttachedStage* stage = nullptr;
  };

  void listen() {
    std::vector<pollfd> files = {{signals_.get(), POLLIN, 0}, {listener_.get(), POLLIN, 0}};
    for (const Connection& connection : connections_) files.push_back({connection.socket.get(), POLLIN, 0});
    poll(files.data(), files.size(), connections_.empty() && !stopping_ ? 10 * kTickMs : kTickMs);
    for (signalfd_siginfo signal;
         files[0].revents != 0 && read(signals_.get(), &signal, sizeof signal) > 0;) {
      if (signal.ssi_signo == SIGCHLD || std::exchange(stopping_, true)) continue;
      log::info("stopping; tasks are parked until the next manager");
      dispatcher_.drain();
    }
    for (std::size_t at = 0; at < connections_.size(); ++at) {
      Connection& connection = connections_[at];
      if (connection.stage == nullptr) {
        if (files[at + 2].revents != 0) greet(connection);
      } else if (files[at + 2].revents != 0 || !connection.stage->process_exists()) {
        connection.stage->end();
        connection = {};
      }
    }
    std::erase_if(connections_, [](const Connection& connection) { return !connection.socket; });
    if (files[1].revents == 0) return;
    while (Descriptor socket = accept_peer(listener_)) connections_.push_back({std::move(socket)});
  }

  void greet(Connection& connection) {
    std::optional<Received> request = receive_message(connection.socket);
    if (request && request->message == Message::kAttach) {
      try {
        connection.stage = &dispatcher_.attach(std::move(request->file), peer_pid(connection.socket));
        send_message(connection.socket, Message::kDone);
        stage_record_s_ = 0;  // Other hosts learn of the stage from its record, so that is written at once.
        return;
      } catch (const Error& error) {
        log::warning("refused a stage: {}", error.what());
        send_message(connection.socket, Message::kRefused);
      }
    }
    if (request && request->message == Message::kSync) askers_.push_back(std::move(connection.socket));
    connection = {};
  }

  void work() {
    const double now_s = monotonic_seconds();
    const bool asked = !askers_.empty();
    const bool progress_due = asked || now_s - progress_s_ > kProgressS;
    const bool stages_due = asked || now_s - stage_record_s_ > kStageRecordS;
    if (progress_due) progress_s_ = now_s;
    if (progress_due) dispatcher_.read_store();
    dispatcher_.tick();
    if (!progress_due) return;
    if (stages_due) stage_record_s_ = now_s;
    dispatcher_.write_store(stages_due);
  }

  Descriptor lock_;
  Descriptor listener_;
  Dispatcher dispatcher_;
  Descriptor signals_ = catch_signals();
  std::vector<Connection> connections_;
  std::vector<Descriptor> askers_;
  double progress_s_ = 0;
  double stage_record_s_ = 0;
  std::string trouble_;
  bool stopping_ = false;
};

}  // namespace

void run_manager(Store& store, const ManagerOptions& options) {
  Manager manager(store, options);
  log::info("harvest manager ready in {}, with a slowdown budget of {:g}%", store.directory().string(),
            100 * options.slowdown_budget);
  manager.run();
}

bool sync_with_manager(const Store& store) {
  const Descriptor socket = connect_in(store.directory());
  if (!socket || !send_message(socket, Message::kSync)) return store.is_shared();
  pollfd reply{socket.get(), POLLIN, 0};
  if (poll(&reply, 1, kSyncTimeoutMs) == 0) {
    log::warning("the harvest manager is not answering; what follows may be out of date");
    return true;
  }
  return receive_message(socket).has_value();
}

}  // namespace millrace::harvest
