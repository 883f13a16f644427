#include "world.h"

#include <algorithm>

#include "base/error.h"
#include "toy_engine.h"

namespace millrace::toy {
namespace {

constexpr double kLinkS = 0.1;
constexpr double kNoticeS = 2.4;     // As a real channel takes to notice a silent peer,
constexpr double kHandshakeS = 4.8;  // and to give up connecting.

constexpr auto kIsLater = [](const auto& a, const auto& b) {
  return std::tie(a.time_s, a.number) > std::tie(b.time_s, b.number);
};

}  // namespace

void World::at(double time_s, wire::Task task) {
  agenda_.push_back({time_s, ++appointments_, std::move(task)});
  std::ranges::push_heap(agenda_, kIsLater);
}

void World::step() {
  std::ranges::pop_heap(agenda_, kIsLater);
  const Appointment next = std::move(agenda_.back());
  agenda_.pop_back();
  now_s_ = next.time_s;
  next.task();
}

void World::clear_agenda() {
  while (!agenda_.empty()) std::exchange(agenda_, {}).clear();
}

double World::draw_s(double most_s) {
  const double share = random.uniform();
  return most_s * share * share * share;
}

// One end of a connection.
struct Process::Socket : std::enable_shared_from_this<Socket> {
  Socket(Process& process, std::string address)
      : owner(process.shared_from_this()), peer_address(std::move(address)) {}

  // What is sent over a link that is cut never arrives, and nor does anything after it.
  void transmit(std::function<void(Socket&)> arrival) {
    World& world = owner->world_;
    is_stalled |= !world.are_linked(owner->address_, peer_address) || owner->has_lost_power_;
    const std::shared_ptr<Socket> far = peer.lock();
    if (is_stalled || !far) return;
    arrives_s = std::max(arrives_s, world.now_s() + world.draw_s(kLinkS));
    far->owner->at(arrives_s, [far, arrival = std::move(arrival)] {
      if (far->is_open) arrival(*far);
    });
  }

  void receive(const wire::Frame& frame) try {
    wire::Message message = wire::decode_message(std::span(frame).subspan(wire::kFrameHeaderBytes));
    if (const auto own = handlers) return own->on_message(message);
    owner->accept_(handle(), message);
  } catch (const Error& error) {
    require(false, std::string("no message is refused: ") + error.what());
  }

  void close(bool tells_peer) {
    if (!std::exchange(is_open, false)) return;
    const auto self = shared_from_this();
    if (tells_peer) transmit([](Socket& far) { far.fail({"it closed the connection"}); });
    owner->sockets_.remove(self);
    if (const auto far = peer.lock()) far->watch();
  }

  void fail(const wire::Failure& failure) {
    if (!is_open) return;
    const auto own = std::exchange(handlers, {});
    close(true);
    if (own) own->on_failure(failure);
  }

  [[nodiscard]] bool hears_nothing() const {
    const auto far = peer.lock();
    return !far || !far->is_open || far->is_stalled || !far->owner->is_awake() ||
           !owner->world_.are_linked(owner->address_, peer_address);
  }

  void watch() {
    if (!is_open || !is_connected || !hears_nothing()) return;
    // A cut that heals has still swallowed whatever was sent meanwhile.
    if (const auto far = peer.lock(); far && !owner->world_.are_linked(owner->address_, peer_address))
      far->is_stalled = true;
    owner->at(owner->now_s() + kNoticeS, [self = shared_from_this()] {
      if (self->hears_nothing()) self->fail({.message = "it did not answer", .is_silence = true});
    });
  }

  std::unique_ptr<wire::Connection> handle();

  std::shared_ptr<Process> owner;
  std::string peer_address;
  std::weak_ptr<Socket> peer;
  std::shared_ptr<wire::Connection::Handlers>
      handlers;                           // Null until an accepted socket has had its first message.
  std::vector<wire::Frame> early_frames;  // Those that were sent before it was connected.
  bool is_open = true;
  bool is_connected = false;
  bool is_stalled = false;
  double arrives_s = 0;  // When the latest thing that it sent arrives.
};

class Process::Handle final : public wire::Connection {
 public:
  explicit Handle(std::shared_ptr<Socket> socket) : socket_(std::move(socket)) {}
  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;
  ~Handle() override {
    socket_->handlers.reset();
    socket_->close(true);
  }

  void set_handlers(Handlers handlers) override {
    socket_->handlers = std::make_shared<Handlers>(std::move(handlers));
  }
  void send(wire::Frame frame) override {
    if (!socket_->is_connected) return socket_->early_frames.push_back(std::move(frame));
    if (socket_->is_open) socket_->transmit([frame = std::move(frame)](Socket& far) { far.receive(frame); });
  }
  void send_last(wire::Frame frame) override { send(std::move(frame)); }

 private:
  std::shared_ptr<Socket> socket_;
};

std::unique_ptr<wire::Connection> Process::Socket::handle() {
  return std::make_unique<Handle>(shared_from_this());
}

std::shared_ptr<Process> Process::start(World& world, const std::string& address) {
  return world.processes[address] = std::make_shared<Process>(world, address);
}

void Process::at(double time_s, wire::Task task) {
  world_.at(time_s, [self = shared_from_this(), task = std::move(task)]() mutable {
    if (self->is_awake()) return task();
    if (self->is_alive_) self->backlog_.push_back(std::move(task));
  });
}

void Process::offload(int lane, std::function<wire::Task()> work) {
  double& free_s = lanes_free_s_[lane];
  free_s = std::max(free_s, now_s()) + world_.draw_s(longest_work_s);
  // As on a real thread, what the work holds is dropped before its task runs.
  at(free_s, [this, work = std::move(work)] { post(work()); });
}

void Process::tick_with(wire::Task tick) {
  tick_ = std::move(tick);
  at(now_s() + world_.random.uniform() * wire::kTickS, [this] { run_tick(); });
}

void Process::run_tick() {
  tick_();
  at(now_s() + wire::kTickS, [this] { run_tick(); });
}

bool Process::can_reach(const std::string& address) const {
  return world_.processes.contains(address) && world_.processes.at(address)->is_awake() &&
         world_.are_linked(address_, address);
}

std::unique_ptr<wire::Connection> Process::connect(const std::string& address,
                                                   wire::Connection::Handlers handlers) {
  const auto near = sockets_.emplace_back(std::make_shared<Socket>(*this, address));
  std::unique_ptr<wire::Connection> connection = near->handle();
  connection->set_handlers(std::move(handlers));
  const bool is_refused = !world_.processes.contains(address);
  at(now_s() + (is_refused ? 0.01 : kHandshakeS), [near, is_refused] {
    if (!near->is_connected) near->fail({.message = "it cannot connect", .is_silence = !is_refused});
  });
  if (is_refused || !world_.are_linked(address_, address)) return connection;
  Process& server = *world_.processes.at(address);
  server.at(now_s() + world_.draw_s(kLinkS), [&server, near] {
    if (!near->is_open) return;
    const auto far = server.sockets_.emplace_back(std::make_shared<Socket>(server, near->owner->address_));
    far->peer = near;
    near->peer = far;
    far->is_connected = true;
    far->transmit([](Socket& opened) {
      opened.is_connected = true;
      for (wire::Frame& frame : std::exchange(opened.early_frames, {}))
        opened.transmit([frame = std::move(frame)](Socket& other) { other.receive(frame); });
      if (const auto handlers = opened.handlers; handlers->on_open) handlers->on_open();
      opened.watch();
    });
    far->watch();
  });
  return connection;
}

void Process::notice_silence() {
  for (const auto& socket : sockets_) socket->watch();
}

void Process::freeze(double seconds) {
  if (!is_awake()) return;
  is_frozen_ = true;
  for (const auto& [address, other] : world_.processes) other->notice_silence();
  world_.at(now_s() + seconds, [self = shared_from_this()] {
    self->is_frozen_ = false;
    for (wire::Task& task : std::exchange(self->backlog_, {})) {
      if (self->is_alive_) std::exchange(task, {})();
    }
    self->notice_silence();
  });
}

void Process::reset_one_connection() {
  if (sockets_.empty()) return;
  const auto socket = *std::next(sockets_.begin(), static_cast<int>(world_.random.below(sockets_.size())));
  for (const auto& end : {socket, socket->peer.lock()}) {
    if (end) end->owner->post([end] { end->fail({"the connection was reset"}); });
  }
}

void Process::end(bool loses_power) {
  is_alive_ = false;
  has_lost_power_ = loses_power;
  backlog_.clear();
  while (!sockets_.empty()) sockets_.front()->close(true);
  world_.processes.erase(address_);
}

}  // namespace millrace::toy
