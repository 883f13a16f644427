#include "wire/pipe.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <thread>
#include <vector>

#include "base/error.h"
#include "base/system.h"

namespace millrace::wire {
namespace {

constexpr double kSpinS = 2e-3;
constexpr std::size_t kMostBytesAtOnce = 1 << 20;

// A pipe carries no heartbeats, so TCP keepalive has to notice a link that is cut.
void watch_for_silence(int descriptor) {
  const auto set = [&](int level, int option, int value) {
    setsockopt(descriptor, level, option, &value, sizeof value);
  };
  set(SOL_SOCKET, SO_KEEPALIVE, 1);
#ifdef __linux__
  set(IPPROTO_TCP, TCP_KEEPIDLE, 2);
  set(IPPROTO_TCP, TCP_KEEPINTVL, 1);
  set(IPPROTO_TCP, TCP_USER_TIMEOUT, 20'000);
#endif
}

}  // namespace

Pipe::Pipe(SSL* connection, int descriptor, bool accepted)
    : connection_(connection), descriptor_(descriptor), greeted_(accepted) {
  watch_for_silence(descriptor);
  BIO_socket_nbio(descriptor, 1);
  SSL_set_fd(connection, descriptor);
  SSL_clear_mode(connection, SSL_MODE_RELEASE_BUFFERS);
  SSL_set_read_ahead(connection, 1);
  if (accepted && SSL_write(connection, "", 1) != 1) shut_down();
}

Pipe::~Pipe() {
  SSL_free(connection_);
  close(descriptor_);
}

void Pipe::shut_down() const { shutdown(descriptor_, SHUT_RDWR); }

std::size_t Pipe::outcome(int result) {
  if (result > 0) return result;
  const int error = SSL_get_error(connection_, result);
  if (error != SSL_ERROR_WANT_READ && error != SSL_ERROR_WANT_WRITE) throw Error("the connection has ended");
  awaited_ = static_cast<short>(awaited_ | (error == SSL_ERROR_WANT_READ ? POLLIN : POLLOUT));
  return 0;
}

// Reads and writes what it can without blocking, and returns whether any bytes moved.
bool Pipe::advance(Transfer& transfer) {
  awaited_ = 0;
  if (char greeting = 0; !greeted_) return greeted_ = outcome(SSL_read(connection_, &greeting, 1)) > 0;
  const auto size = [](auto bytes) { return static_cast<int>(std::min(bytes.size(), kMostBytesAtOnce)); };
  auto& [pipe, out, in] = transfer;
  const std::size_t written = out.empty() ? 0 : outcome(SSL_write(connection_, out.data(), size(out)));
  const std::size_t received = in.empty() ? 0 : outcome(SSL_read(connection_, in.data(), size(in)));
  out = out.subspan(written);
  in = in.subspan(received);
  return written + received > 0;
}

void Pipe::transfer(std::span<Transfer> transfers) {
  ERR_clear_error();
  std::vector<pollfd> waiting;
  for (double moved_s = monotonic_seconds();;) {
    bool moved = false;
    waiting.clear();
    for (Transfer& one : transfers) {
      if (one.out.empty() && one.in.empty()) continue;
      moved |= one.pipe->advance(one);
      waiting.push_back({one.pipe->descriptor_, one.pipe->awaited_, 0});
    }
    if (waiting.empty()) return;
    if (moved) {
      moved_s = monotonic_seconds();
    } else if (monotonic_seconds() < moved_s + kSpinS) {
      std::this_thread::yield();
    } else {
      poll(waiting.data(), waiting.size(), -1);
    }
  }
}

}  // namespace millrace::wire
