#include "millrace/stage.h"

#include <poll.h>
#include <sys/eventfd.h>

#include <cmath>
#include <csignal>
#include <thread>

#include "base/error.h"
#include "base/log.h"
#include "base/system.h"
#include "harvest/client/cuda.h"
#include "harvest/client/describe.h"
#include "harvest/client/link.h"
#include "harvest/client/recorder.h"

namespace millrace::harvest {
namespace {

constexpr int kRetryMs = 100;
constexpr double kKeeperSilenceS = 5;

// Keeps a board attached to whichever manager is running, from a thread of its own.
class Attachment {
 public:
  explicit Attachment(int board_file) : directory_(harvest_directory()), board_file_(board_file) {
    if (!stop_) throw Error("cannot make an event: {}", std::strerror(errno));
    thread_ = std::thread([this] { maintain(); });
  }
  Attachment(const Attachment&) = delete;
  Attachment& operator=(const Attachment&) = delete;
  ~Attachment() {
    eventfd_write(stop_.get(), 1);
    thread_.join();
  }

  [[nodiscard]] bool connected() const { return connected_; }
  // Whether the thread has looked for a manager and found none.
  [[nodiscard]] bool is_alone() const { return is_alone_; }

 private:
  // Waits for the socket or the timeout. Returns false once it is time to stop.
  bool await(const Descriptor& socket, int timeout_ms) {
    pollfd files[] = {{stop_.get(), POLLIN, 0}, {socket.get(), POLLIN, 0}};
    poll(files, 2, timeout_ms);
    return files[0].revents == 0;
  }

  void maintain() {
    block_signals();

    do {
      const Descriptor socket = connect_in(directory_);
      is_alone_ = !socket;
      if (!socket || !send_message(socket, Message::kAttach, board_file_)) continue;
      while (await(socket, -1)) {
        const std::optional<Received> reply = receive_message(socket);
        if (!reply) break;
        if (reply->message == Message::kRefused) {
          log::warning("the harvest manager is another version of Millrace; this stage is not harvested");
          return;
        }
        connected_ = true;
      }
      connected_ = false;
    } while (await(Descriptor(), kRetryMs));
  }

  std::filesystem::path directory_;
  int board_file_;
  Descriptor stop_{eventfd(0, EFD_CLOEXEC)};
  std::atomic<bool> connected_ = false;
  std::atomic<bool> is_alone_ = false;
  std::thread thread_;
};

bool has_processes(const Slot& slot) {
  return std::ranges::any_of(std::array{slot.keeper, slot.pid.load(), -slot.process_group}, [](pid_t target) {
    return target != 0 && (kill(target, 0) == 0 || errno == EPERM);
  });
}

// A mark on its way through a CUDA stream, which may outlive the stage.
struct QueuedMark {
  std::shared_ptr<Recorder> recorder;
  Mark mark;
  // A mark in a CUDA graph is never freed, since nothing says when the graph is destroyed.
  bool is_in_graph = false;

  static void deliver(void* argument) {
    const auto* queued = static_cast<QueuedMark*>(argument);
    queued->recorder->apply(queued->mark);
    if (!queued->is_in_graph) delete queued;
  }
};

}  // namespace

class Stage::Impl {
 public:
  explicit Impl(const StageInfo& info) : ordinal(info.ordinal), recorder(std::make_shared<Recorder>(info)) {
    if (info.device_id.str().empty()) throw Error("the CUDA driver does not show {}", info.device.str());

    attachment = std::make_unique<Attachment>(recorder->board().file());
  }

  [[nodiscard]] Board& board() const { return *recorder->board(); }

  void mark(Mark::Kind kind, std::string_view label = {}, double length_s = 0) {
    if (broken || (kind == Mark::Kind::kEnd && !open)) return;
    const bool is_in_graph = stream && cuda::is_capturing(ordinal, *stream);
    // A mark holds the stream up, so none is queued while no manager could use it. A captured graph gets its
    // marks anyway, since it may be replayed after a manager has started.
    if (stream && !is_in_graph && !open && attachment->is_alone()) return;
    open = kind != Mark::Kind::kEnd && kind != Mark::Kind::kStepEnd;
    const Mark mark{kind, open ? recorder->label(label) : 0, length_s, stream.has_value()};
    if (!stream) return recorder->apply(mark);
    auto* queued = new QueuedMark{recorder, mark, is_in_graph};
    if (cuda::launch_host_function(ordinal, *stream, QueuedMark::deliver, queued)) return;
    delete queued;
    log::warning("cannot mark bubbles on this CUDA stream; this stage is no longer harvested");
    broken = true;
    board().suspended = true;
    board().wake(kOrders);
  }

  int ordinal;
  std::shared_ptr<Recorder> recorder;
  std::unique_ptr<Attachment> attachment;
  std::optional<void*> stream;
  pid_t owner = getpid();
  std::atomic<int> suspensions = 0;
  bool open = false;
  bool broken = false;
};

Stage::Stage(const StageOptions& options) {
  const StageInfo info = describe_stage(options);
  try {
    impl_ = std::make_unique<Impl>(info);
  } catch (const std::exception& error) {
    log::warning("stage {} is not harvested: {}", options.index, error.what());
  }
}

Stage::~Stage() {
  if (!impl_) return;
  if (impl_->owner != getpid()) {
    // A forked child has no thread to join, and the board is still its parent's.
    [[maybe_unused]] const Impl* abandoned = impl_.release();
    return;
  }
  impl_->recorder->apply({});
  impl_->board().ended = true;
  suspend(0);
}

void Stage::begin_bubble(std::string_view label) noexcept {
  if (impl_) impl_->mark(Mark::Kind::kLearned, label);
}

void Stage::begin_timed_bubble(double seconds, std::string_view label) noexcept {
  if (impl_) impl_->mark(Mark::Kind::kTimed, label, std::isfinite(seconds) ? std::max(seconds, 0.0) : 0);
}

void Stage::begin_open_bubble(std::string_view label) noexcept {
  if (impl_) impl_->mark(Mark::Kind::kOpenEnded, label);
}

void Stage::end_bubble() noexcept {
  if (impl_) impl_->mark(Mark::Kind::kEnd);
}

void Stage::end_step() noexcept {
  if (impl_) impl_->mark(Mark::Kind::kStepEnd);
}

void Stage::use_stream(void* stream) noexcept {
  if (impl_ && impl_->recorder->kind() == DeviceKind::kCuda) impl_->stream = stream;
}

bool Stage::suspend(double timeout_s) noexcept {
  if (!impl_) return true;
  Board& board = impl_->board();
  ++impl_->suspensions;
  board.suspended = true;
  board.wake(kOrders);
  // Keepers act on the flag themselves, so this works with a dead or stopped manager too.
  const double until_s = monotonic_seconds() + timeout_s;
  for (;;) {
    const std::uint32_t seen = board.signal;
    const double now_s = monotonic_seconds();
    const auto holds_on = [&](const Slot& slot) {
      // A task may hold a GPU's memory for as long as any of its processes exists, whatever became of its
      // keeper.
      return slot.is_resident() && (now_s - slot.heartbeat_s < kKeeperSilenceS ||
                                    (board.info.kind == DeviceKind::kCuda && has_processes(slot)));
    };
    if (std::ranges::none_of(board.slots, holds_on)) return true;
    if (!(now_s < until_s)) return false;
    board.wait(seen, kOrders, std::min(until_s, now_s + 0.1));
  }
}

void Stage::resume() noexcept {
  if (!impl_ || impl_->suspensions == 0) return;
  if (--impl_->suspensions == 0) impl_->board().suspended = impl_->broken;
}

StageActivity Stage::activity() const {
  if (!impl_) return {};
  const Board& board = impl_->board();
  StageActivity activity{.connected = impl_->attachment->connected(), .harvested_s = board.harvested_s};
  activity.bubble_s = board.bubble.load().clock_s(monotonic_seconds());
  for (int at = 0; at < kSlots; ++at) {
    const Slot& slot = board.slots[at];
    if (slot.is_resident()) activity.tasks.push_back({slot.name.str(), board.state_of(at), slot.steps});
  }
  return activity;
}

}  // namespace millrace::harvest
