#include "api/server.h"

#include <sys/resource.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <format>
#include <unordered_map>

#include "api/connection.h"
#include "api/routes.h"
#include "base/log.h"
#include "base/system.h"

namespace millrace::api {
namespace {

// Past the limit this many more are accepted, for /health and to be told 429. The rest are closed at once.
constexpr std::size_t kSurplusConnections = 256;
constexpr std::size_t kOtherFiles = 256;
constexpr double kLongestDrainS = 600;

// The most connections that leave file descriptors for the cluster itself.
std::size_t affordable_connections(std::size_t wanted) {
  constexpr std::size_t kSpare = kSurplusConnections + kOtherFiles;
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = std::max(files.rlim_cur, std::min<rlim_t>(files.rlim_max, wanted + kSpare));
  setrlimit(RLIMIT_NOFILE, &files);
  getrlimit(RLIMIT_NOFILE, &files);
  if (files.rlim_cur >= wanted + kSpare) return wanted;
  const std::size_t affordable = std::max<std::size_t>(files.rlim_cur, kSpare + 16) - kSpare;
  log::warning("The limit on open files (ulimit -n) leaves room for only {} API connections", affordable);
  return affordable;
}

double tick_seconds(const Limits& limits) {
  return std::min({4.0, limits.read_timeout_s, limits.write_timeout_s, limits.silence_s}) / 4;
}

}  // namespace

class Server::Listener {
 public:
  Listener(boost::asio::io_context& io, Models& models, Options given)
      : options(std::move(given)),
        transport(
            Transport::listen(io, options, tick_seconds(options.limits),
                              {[this](auto socket) { accept(std::move(socket)); }, [this] { tick(); }})),
        max_connections_(affordable_connections(options.limits.connections)),
        models_(models),
        routes_(models, options, *transport),
        site_{options, routes_, *transport,
              [this](Connection* connection) { connections_.erase(connection); }} {}

  void stop() {
    routes_.close();
    transport->stop();
    for (const auto& connection : snapshot()) connection->shut_down();
  }

  void drain(std::function<void()> done) {
    routes_.close();
    on_drained_ = std::move(done);
    drain_deadline_s_ = monotonic_seconds() + kLongestDrainS;
    check_drained();
  }

  // Workers ask for this, and they are not told of anybody's usage or batches.
  [[nodiscard]] Json describe_cluster() const { return routes_.describe_cluster({"no key has this name"}); }
  void read_keys_again(Options fresh) { routes_.read_keys_again(std::move(fresh)); }

  const Options options;
  std::shared_ptr<Transport> transport;

 private:
  void accept(std::unique_ptr<Socket> socket) {
    if (connections_.size() >= max_connections_ + kSurplusConnections) return;
    auto connection =
        std::make_shared<Connection>(site_, std::move(socket), connections_.size() >= max_connections_);
    connections_.emplace(connection.get(), connection);
    connection->start();
  }

  void tick() {
    const double now_s = monotonic_seconds();
    for (const auto& connection : snapshot()) connection->tick(now_s);
    routes_.tick();
    check_drained();
  }

  void check_drained() {
    if (!on_drained_) return;
    const bool is_answering =
        std::ranges::any_of(connections_, [](const auto& entry) { return entry.second->is_answering(); });
    const bool can_serve = std::ranges::any_of(models_.list(), [](const auto& model) {
      return model->served.health().state != coordinator::ModelState::kWaiting;
    });
    if (!is_answering || !can_serve || monotonic_seconds() > drain_deadline_s_)
      std::exchange(on_drained_, {})();
  }

  // A connection that closes leaves the table.
  [[nodiscard]] std::vector<std::shared_ptr<Connection>> snapshot() const {
    std::vector<std::shared_ptr<Connection>> all;
    all.reserve(connections_.size());
    for (const auto& [key, connection] : connections_) all.push_back(connection);
    return all;
  }

  std::size_t max_connections_;
  Models& models_;
  Routes routes_;
  Site site_;
  std::function<void()> on_drained_;
  double drain_deadline_s_ = 0;
  std::unordered_map<Connection*, std::shared_ptr<Connection>> connections_;
};

Server::Server(boost::asio::io_context& io, Models& models, Options options)
    : listener_(std::make_unique<Listener>(io, models, std::move(options))) {}

Server::~Server() { stop(); }

int Server::port() const { return listener_->transport->port(); }

std::string Server::url() const {
  const Options& options = listener_->options;
  const bool ipv6 = options.host.find(':') != std::string::npos;
  return std::format("{}://{}:{}", options.tls_key.empty() ? "http" : "https",
                     ipv6 ? "[" + options.host + "]" : options.host, port());
}

Json Server::describe_cluster() const { return listener_->describe_cluster(); }

void Server::read_keys_again(Options options) { listener_->read_keys_again(std::move(options)); }

void Server::drain(std::function<void()> done) { listener_->drain(std::move(done)); }

void Server::stop() { listener_->stop(); }

}  // namespace millrace::api
