// Usage: relay TARGET_PORT
// A slow link: forwards loopback TCP connections to TARGET_PORT, and prints the port it listens on. Each line
// of standard input, "ONE_WAY_SECONDS BYTES_PER_SECOND", sets the link from then on. It ends with its input.
#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <csignal>
#include <deque>
#include <iostream>
#include <memory>
#include <mutex>
#include <string>
#include <thread>

#include "punctual.h"

namespace {

using Clock = std::chrono::steady_clock;

constexpr std::size_t kPieceBytes = 64 * 1024;
constexpr auto kQueueTime =
    std::chrono::milliseconds(5);  // A sender waits once this much is waiting to leave.

// One direction, which all connections share.
class Direction {
 public:
  void set(double delay_s, double bytes_per_s) {
    const std::lock_guard lock(mutex_);
    delay_s_ = delay_s;
    bytes_per_s_ = bytes_per_s;
  }

  // When the bytes will have left, and when they arrive.
  std::pair<Clock::time_point, Clock::time_point> send(std::size_t bytes) {
    const auto span = [](double seconds) {
      return std::chrono::nanoseconds(static_cast<std::int64_t>(seconds * 1e9));
    };
    const std::lock_guard lock(mutex_);
    free_at_ = std::max(free_at_, Clock::now()) + span(bytes / bytes_per_s_);
    return {free_at_, free_at_ + span(delay_s_)};
  }

 private:
  std::mutex mutex_;
  double delay_s_ = 0;
  double bytes_per_s_ = 1e15;
  Clock::time_point free_at_;
};

Direction directions[2];

void carry(int from, int to, Direction& direction) {
  be_punctual();
  std::mutex mutex;
  std::condition_variable arrived;
  std::deque<std::pair<Clock::time_point, std::string>> pieces;  // An empty one is the end.
  std::thread deliver([&] {
    be_punctual();
    while (true) {
      std::unique_lock lock(mutex);
      arrived.wait(lock, [&] { return !pieces.empty(); });
      const auto [due, bytes] = std::move(pieces.front());
      pieces.pop_front();
      lock.unlock();
      std::this_thread::sleep_until(due);
      if (bytes.empty()) break;
      if (send(to, bytes.data(), bytes.size(), 0) < 0) shutdown(from, SHUT_RD);
    }
    shutdown(to, SHUT_WR);
  });
  std::string buffer(kPieceBytes, '\0');
  for (ssize_t count = 1; count > 0;) {
    count = std::max<ssize_t>(0, recv(from, buffer.data(), buffer.size(), 0));
    const auto [left, due] = direction.send(count);
    {
      const std::lock_guard lock(mutex);
      pieces.emplace_back(due, buffer.substr(0, count));
    }
    arrived.notify_one();
    std::this_thread::sleep_until(left - kQueueTime);
  }
  deliver.join();
}

sockaddr_in loopback(int port) {
  sockaddr_in address{};
  address.sin_family = AF_INET;
  address.sin_port = htons(port);
  address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  return address;
}

void join_ends(int client, int target_port) {
  const int server = socket(AF_INET, SOCK_STREAM, 0);
  const sockaddr_in target = loopback(target_port);
  if (connect(server, reinterpret_cast<const sockaddr*>(&target), sizeof target) == 0) {
    const int on = 1;
    for (const int end : {client, server}) setsockopt(end, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    std::thread back([&] { carry(server, client, directions[1]); });
    carry(client, server, directions[0]);
    back.join();
  }
  close(server);
  close(client);
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2) return 2;
  std::signal(SIGPIPE, SIG_IGN);
  const int listener = socket(AF_INET, SOCK_STREAM, 0);
  sockaddr_in address = loopback(0);
  socklen_t size = sizeof address;
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  if (bind(listener, generic, size) != 0 || listen(listener, 64) != 0 ||
      getsockname(listener, generic, &size) != 0) {
    std::perror("relay");
    return 1;
  }
  std::cout << ntohs(address.sin_port) << '\n' << std::flush;
  std::thread([listener, target_port = std::stoi(argv[1])] {
    for (int client = 0; (client = accept(listener, nullptr, nullptr)) >= 0;) {
      std::thread(join_ends, client, target_port).detach();
    }
  }).detach();
  for (double delay_s = 0, bytes_per_s = 0; std::cin >> delay_s >> bytes_per_s;) {
    for (Direction& direction : directions) direction.set(delay_s, bytes_per_s);
  }
  _exit(0);
}
