#include "wire/channel.h"

#include <fcntl.h>

#include <boost/asio/connect.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/ssl.hpp>
#include <boost/asio/write.hpp>
#include <deque>

#include "base/error.h"
#include "base/log.h"
#include "base/system.h"
#include "wire/tls.h"

namespace millrace::wire {
namespace {

namespace asio = boost::asio;
using asio::ip::tcp;
using ErrorCode = boost::system::error_code;

constexpr double kTickS = 0.3;
constexpr int kSilentTicks = 7;
constexpr int kHandshakeTicks = 16;
constexpr std::size_t kMaxHandshakes = 256;

asio::ssl::context& tls_context() {
  static asio::ssl::context context(asio::ssl::context::tls);
  return context;
}

Address to_address(const tcp::endpoint& endpoint) {
  auto ip = endpoint.address();
  if (ip.is_v6() && ip.to_v6().is_v4_mapped())
    ip = asio::ip::make_address_v4(asio::ip::v4_mapped, ip.to_v6());
  return {ip.to_string(), endpoint.port()};
}

}  // namespace

// A Channel's socket and buffers. Pending operations share ownership of it, so it can outlive the Channel.
class Channel::Stream : public std::enable_shared_from_this<Stream> {
 public:
  Stream(Loop& loop, const Key& key) : key_(key), stream_(loop.context(), tls_context()), ticker_(loop) {}

  tcp::socket& socket() { return stream_.next_layer(); }
  [[nodiscard]] bool in_handshake() const { return !open_ && !closed_; }
  void set_handlers(Handlers handlers) { handlers_ = std::make_shared<Handlers>(std::move(handlers)); }
  void set_patience(double seconds) { patience_ticks_ = static_cast<int>(seconds / kTickS); }

  void connect(const Address& address) {
    remote = address;
    tick();
    const auto on_endpoints = [self = shared_from_this()](ErrorCode error, const auto& endpoints) {
      if (self->closed_) return;
      if (error)
        return self->fail({std::format("cannot find the host {}: {}", self->remote.host, error.message())});
      asio::async_connect(self->socket(), endpoints, [self](ErrorCode failed, const tcp::endpoint&) {
        if (failed)
          return self->fail({std::format("cannot connect to {}: {}", self->remote.text(), failed.message())});
        self->handshake(asio::ssl::stream_base::client);
      });
    };
    const auto resolver = std::make_shared<tcp::resolver>(stream_.get_executor());
    resolver->async_resolve(
        address.host, std::to_string(address.port), tcp::resolver::numeric_service,
        [resolver, on_endpoints](ErrorCode error, const tcp::resolver::results_type& found) {
          on_endpoints(error, found);
        });
  }

  void accept() {
    ErrorCode error;
    remote = to_address(socket().remote_endpoint(error));
    tick();
    handshake(asio::ssl::stream_base::server);
  }

  void send(Frame frame) {
    if (closed_) return;
    // Small frames that are waiting anyway share one TLS record and one system call.
    if (outbox_.size() > (writing_ ? 1 : 0) && outbox_.back().size() + frame.size() <= 16 << 10) {
      outbox_.back().insert(outbox_.back().end(), frame.begin(), frame.end());
    } else {
      outbox_.push_back(std::move(frame));
    }
    write();
  }

  // Closing with unread input resets the connection, which can discard what was just sent. So a lingering
  // connection reads on until the peer closes or falls silent, but sends no more heartbeats.
  void linger() { lingering_ = true; }

  void abandon() {
    handlers_.reset();
    if (!lingering_) close();
  }

  void close() {
    closed_ = true;
    ticker_.cancel();
    ErrorCode ignored;
    std::ignore = socket().close(ignored);
  }

  std::unique_ptr<Pipe> detach() {
    SSL* connection = stream_.native_handle();
    SSL_up_ref(connection);
    auto pipe = std::make_unique<Pipe>(connection, socket().release(), SSL_is_server(connection) == 1);
    close();
    return pipe;
  }

  std::string purpose;
  Address local;
  Address remote;

 private:
  void handshake(asio::ssl::stream_base::handshake_type side) {
    if (closed_) return;
    ErrorCode ignored;
    std::ignore = socket().set_option(tcp::no_delay(true), ignored);
    fcntl(socket().native_handle(), F_SETFD, FD_CLOEXEC);
    local = to_address(socket().local_endpoint(ignored));
    require_key(stream_.native_handle(), key_, side == asio::ssl::stream_base::server, purpose);
    stream_.async_handshake(side, [self = shared_from_this()](ErrorCode error) { self->opened(error); });
  }

  void opened(ErrorCode error) {
    if (closed_) return;
    if (error.category() == asio::error::get_ssl_category() && is_key_mismatch(error.value())) {
      return fail({std::format("wrong token: {} has a different MILLRACE_TOKEN", remote.text()), true});
    }
    if (error || !used_key(stream_.native_handle())) {
      return fail({std::format("{} did not complete Millrace's cluster handshake: {}", remote.text(),
                               error.message())});
    }
    open_ = true;
    silent_ticks_ = 0;
    if (const auto handlers = handlers_; handlers && handlers->on_open) handlers->on_open();
    read();
    write();
  }

  void read() {
    if (closed_) return;
    const auto space = reader_.space();
    stream_.async_read_some(asio::buffer(space.data(), space.size()),
                            [self = shared_from_this()](ErrorCode error, std::size_t bytes) {
                              if (error) return self->lost(error);
                              self->deliver(bytes);
                              self->read();
                            });
  }

  void deliver(std::size_t bytes) {
    silent_ticks_ = 0;
    reader_.received(bytes);
    try {
      for (Message message; !closed_ && reader_.next(message);) {
        if (const auto handlers = handlers_) handlers->on_message(message);
      }
    } catch (const Error& error) {
      fail({error.what()});
    }
  }

  void write() {
    if (!open_ || closed_ || writing_ || outbox_.empty()) return;
    writing_ = true;
    asio::async_write(stream_, asio::buffer(outbox_.front()),
                      [self = shared_from_this()](ErrorCode error, std::size_t) {
                        if (error) return self->lost(error);
                        self->writing_ = false;
                        self->outbox_.pop_front();
                        self->write();
                      });
  }

  // Silence is counted in ticks, not by the clock, so a process that was itself paused does not take its peer
  // for lost.
  void tick() {
    if (silent_ticks_++ >= (open_ ? patience_ticks_ : kHandshakeTicks)) {
      const double silent_s = (silent_ticks_ - 1) * kTickS;
      return fail({.message = std::format("{} did not answer for {:.1f} s", remote.text(), silent_s),
                   .is_silence = true});
    }
    if (open_ && !lingering_ && outbox_.empty()) send(Frame(kFrameHeaderBytes));
    ticker_.after(kTickS, [weak = weak_from_this()] {
      if (const auto self = weak.lock()) self->tick();
    });
  }

  void lost(ErrorCode error) {
    const bool ended = error == asio::ssl::error::stream_truncated || error == asio::error::eof;
    fail({ended ? std::format("{} closed the connection", remote.text())
                : std::format("the connection to {} broke: {}", remote.text(), error.message())});
  }

  void fail(const Failure& failure) {
    if (closed_) return;
    close();
    if (const auto handlers = std::move(handlers_)) handlers->on_failure(failure);
  }

  Key key_;
  asio::ssl::stream<tcp::socket> stream_;
  Timer ticker_;
  std::shared_ptr<Handlers> handlers_;  // Shared, so that a running handler survives its replacement.
  FrameReader reader_;
  std::deque<Frame> outbox_;
  int silent_ticks_ = 0;
  int patience_ticks_ = kSilentTicks;
  bool open_ = false;
  bool closed_ = false;
  bool writing_ = false;
  bool lingering_ = false;
};

Channel::Channel(Loop& loop, const Key& key, const Address& address, Handlers handlers, std::string purpose)
    : connection_(std::make_shared<Stream>(loop, key)) {
  connection_->set_handlers(std::move(handlers));
  connection_->purpose = std::move(purpose);
  connection_->connect(address);
}

Channel::Channel(std::shared_ptr<Stream> accepted) : connection_(std::move(accepted)) {}
Channel::~Channel() { connection_->abandon(); }

void Channel::set_handlers(Handlers handlers) { connection_->set_handlers(std::move(handlers)); }
void Channel::set_patience(double seconds) { connection_->set_patience(seconds); }
void Channel::send(Frame frame) { connection_->send(std::move(frame)); }
const std::string& Channel::purpose() const { return connection_->purpose; }
std::unique_ptr<Pipe> Channel::detach() { return connection_->detach(); }
Address Channel::local_address() const { return connection_->local; }

void Channel::send_last(Frame frame) {
  connection_->send(std::move(frame));
  connection_->linger();
}

// A Listener's socket and unfinished handshakes. A pending accept shares ownership of it.
class Listener::State : public std::enable_shared_from_this<State> {
 public:
  State(Loop& loop, const Key& key, OnChannel on_channel)
      : acceptor(loop.context()), loop_(loop), key_(key), on_channel_(std::move(on_channel)), retry_(loop) {}

  void accept() {
    const auto connection = std::make_shared<Channel::Stream>(loop_, key_);
    acceptor.async_accept(connection->socket(), [self = shared_from_this(), connection](ErrorCode error) {
      if (!self->acceptor.is_open()) return;
      // An error most likely means that descriptors have run out, so accepting again at once would spin.
      if (error) return self->retry_.after(0.1, [state = self.get()] { state->accept(); });
      self->admit(connection);
      self->accept();
    });
  }

  void close() {
    ErrorCode ignored;
    std::ignore = acceptor.close(ignored);
    retry_.cancel();
    for (const auto& connection : handshakes_) {
      if (connection->in_handshake()) connection->close();
    }
  }

  tcp::acceptor acceptor;

 private:
  void admit(const std::shared_ptr<Channel::Stream>& connection) {
    // At the limit the oldest handshake is dropped, so that connections which never speak cannot lock workers
    // out.
    std::erase_if(handshakes_, [](const auto& other) { return !other->in_handshake(); });
    if (handshakes_.size() >= kMaxHandshakes) handshakes_.front()->close();
    handshakes_.push_back(connection);
    const auto hand_over = [this, weak = std::weak_ptr(connection)] {
      on_channel_(std::make_unique<Channel>(weak.lock()));
    };
    connection->set_handlers(
        {.on_open = hand_over, .on_failure = [this](const Failure& failure) { warn(failure); }});
    connection->accept();
  }

  void warn(const Failure& failure) {
    if (monotonic_seconds() < quiet_until_s_) return;
    quiet_until_s_ = monotonic_seconds() + 5;
    log::warning("refused a connection: {}", failure.message);
  }

  Loop& loop_;
  Key key_;
  OnChannel on_channel_;
  Timer retry_;
  std::deque<std::shared_ptr<Channel::Stream>> handshakes_;
  double quiet_until_s_ = 0;
};

Listener::Listener(Loop& loop, const Key& key, const Address& address, OnChannel on_channel)
    : state_(std::make_shared<State>(loop, key, std::move(on_channel))) {
  try {
    const tcp::endpoint endpoint =
        *tcp::resolver(loop.context())
             .resolve(address.host, std::to_string(address.port), tcp::resolver::passive)
             .begin();
    state_->acceptor = tcp::acceptor(loop.context(), endpoint);
  } catch (const boost::system::system_error& error) {
    throw Error("cannot listen on {}: {}", address.text(), error.code().message());
  }
  fcntl(state_->acceptor.native_handle(), F_SETFD, FD_CLOEXEC);
  state_->accept();
}

Listener::~Listener() { state_->close(); }

Address Listener::address() const { return to_address(state_->acceptor.local_endpoint()); }

}  // namespace millrace::wire
