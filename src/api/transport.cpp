#include "api/transport.h"

#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/ssl.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/thread_pool.hpp>

#include <optional>
#include <tuple>

#include "api/local_user.h"
#include "base/error.h"
#include "base/log.h"

namespace millrace::api {
namespace {

namespace asio = boost::asio;
using asio::ip::tcp;
using boost::system::error_code;

// Left to itself the kernel would keep megabytes for each client that does not read.
constexpr int kSendBufferBytes = 128 * 1024;
constexpr int kThreadsInLane = 4;

auto reporting(Socket::Done done) {
  return [done = std::move(done)](const error_code& error, std::size_t bytes) { done(error ? 0 : bytes); };
}

class TcpSocket final : public Socket {
 public:
  TcpSocket(tcp::socket socket, asio::ssl::context* tls)
      : socket_(std::move(socket)), local_user_(user_at_other_end(socket_.native_handle())) {
    std::ignore = socket_.set_option(tcp::no_delay(true), ignored_);
    std::ignore = socket_.set_option(tcp::socket::send_buffer_size(kSendBufferBytes), ignored_);
    std::ignore = socket_.non_blocking(true, ignored_);
    if (tls != nullptr) tls_.emplace(socket_, *tls);
  }

  void read(std::span<char> into, Done done) override {
    const auto buffer = asio::buffer(into.data(), into.size());
    if (!tls_) return socket_.async_read_some(buffer, reporting(std::move(done)));
    if (std::exchange(greeted_, true)) return tls_->async_read_some(buffer, reporting(std::move(done)));
    tls_->async_handshake(asio::ssl::stream_base::server,
                          [this, into, done = std::move(done)](const error_code& error) {
                            if (error) return done(0);
                            read(into, done);
                          });
  }

  void write_some(std::string_view bytes, Done done) override {
    if (tls_) return tls_->async_write_some(asio::buffer(bytes), reporting(std::move(done)));
    socket_.async_write_some(asio::buffer(bytes), reporting(std::move(done)));
  }

  std::size_t try_write(std::string_view bytes) override {
    return tls_ ? 0 : socket_.write_some(asio::buffer(bytes), ignored_);
  }

  [[nodiscard]] std::optional<uid_t> local_user() const override { return local_user_; }
  void stop_writing() override { std::ignore = socket_.shutdown(tcp::socket::shutdown_send, ignored_); }
  void close() override { std::ignore = socket_.close(ignored_); }

 private:
  tcp::socket socket_;
  std::optional<uid_t> local_user_;
  std::optional<asio::ssl::stream<tcp::socket&>> tls_;
  bool greeted_ = false;
  error_code ignored_;  // Errors are ignored, since a broken socket shows in the read that is always pending.
};

std::unique_ptr<asio::ssl::context> load_tls(const Options& options) {
  if (options.tls_certificate.empty() && options.tls_key.empty()) return nullptr;
  if (options.tls_certificate.empty() || options.tls_key.empty())
    throw InputError("TLS needs both a certificate and its key");
  auto tls = std::make_unique<asio::ssl::context>(asio::ssl::context::tls_server);
  SSL_CTX_set_min_proto_version(tls->native_handle(), TLS1_2_VERSION);
  error_code error;
  std::ignore = tls->use_certificate_chain_file(options.tls_certificate.string(), error);
  if (error)
    throw InputError("{}: cannot use it as a PEM certificate: {}", options.tls_certificate.string(),
                     error.message());
  std::ignore = tls->use_private_key_file(options.tls_key.string(), asio::ssl::context::pem, error);
  if (error || SSL_CTX_check_private_key(tls->native_handle()) != 1) {
    throw InputError("{}: cannot use it as the certificate's PEM key: {}", options.tls_key.string(),
                     error ? error.message() : "they do not match");
  }
  return tls;
}

tcp::acceptor bind_port(asio::io_context& io, const Options& options) {
  if (options.port < 0 || options.port > 65535) throw InputError("--port: {} is not a port", options.port);
  error_code error;
  const auto found =
      tcp::resolver(io).resolve(options.host, std::to_string(options.port), tcp::resolver::passive, error);
  if (error || found.empty())
    throw InputError("--host: cannot resolve '{}': {}", options.host, error.message());
  const tcp::endpoint endpoint = *found.begin();
  if (!endpoint.address().is_loopback() && !options.has_keys() && !options.allow_unauthenticated) {
    throw InputError(
        "--host {} lets other machines use the API. Give it a key with --api-key or $MILLRACE_API_KEY, or "
        "pass "
        "--allow-unauthenticated",
        options.host);
  }
  try {
    return {io, endpoint};
  } catch (const boost::system::system_error& failure) {
    throw InputError("cannot listen on {} port {}: {}. Choose another with --host or --port", options.host,
                     options.port, failure.code().message());
  }
}

class AsioTransport final : public Transport, public std::enable_shared_from_this<AsioTransport> {
 public:
  AsioTransport(asio::io_context& io, const Options& options, double tick_s, Events events)
      : io_(io),
        tls_(load_tls(options)),
        acceptor_(bind_port(io, options)),
        port_(acceptor_.local_endpoint().port()),
        timer_(io),
        tick_(static_cast<std::int64_t>(tick_s * 1000)),
        events_(std::move(events)) {}

  // Also resumes accepting after a failure, such as having no file descriptor left.
  void tick() {
    if (!accepting_) accept();
    timer_.expires_after(tick_);
    timer_.async_wait([self = shared_from_this()](const error_code&) {
      if (self->stopped_) return;
      self->events_.tick();
      self->tick();
    });
  }

  [[nodiscard]] int port() const override { return port_; }

  void offload(Lane lane, std::function<void()> work) override {
    asio::post(lane == Lane::kQuick  ? quick_lane_
               : lane == Lane::kSlow ? slow_lane_
                                     : batch_lane_,
               std::move(work));
  }

  void defer(std::function<void()> action) override {
    asio::post(io_, [self = shared_from_this(), action = std::move(action)] {
      if (!self->stopped_) action();
    });
  }

  void stop() override {
    if (std::exchange(stopped_, true)) return;
    error_code ignored;
    std::ignore = acceptor_.close(ignored);
    timer_.cancel();
    for (asio::thread_pool* lane : {&quick_lane_, &slow_lane_, &batch_lane_}) {
      lane->stop();
      lane->join();
    }
  }

 private:
  void accept() {
    accepting_ = true;
    acceptor_.async_accept([self = shared_from_this()](const error_code& error, tcp::socket socket) {
      self->accepting_ = false;
      if (self->stopped_) return;
      if (error) return log::warning("The API cannot accept a connection: {}", error.message());
      self->events_.accepted(std::make_unique<TcpSocket>(std::move(socket), self->tls_.get()));
      self->accept();
    });
  }

  asio::io_context& io_;
  std::unique_ptr<asio::ssl::context> tls_;
  tcp::acceptor acceptor_;
  int port_;
  asio::steady_timer timer_;
  std::chrono::milliseconds tick_;
  Events events_;
  asio::thread_pool quick_lane_{kThreadsInLane};
  asio::thread_pool slow_lane_{kThreadsInLane};
  asio::thread_pool batch_lane_{1};
  bool accepting_ = false;
  bool stopped_ = false;
};

}  // namespace

std::shared_ptr<Transport> Transport::listen(asio::io_context& io, const Options& options, double tick_s,
                                             Events events) {
  auto transport = std::make_shared<AsioTransport>(io, options, tick_s, std::move(events));
  transport->tick();
  return transport;
}

}  // namespace millrace::api
