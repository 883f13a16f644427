#pragma once

#include <openssl/types.h>

#include <cstddef>
#include <span>

namespace millrace::wire {

// An authenticated connection that one thread reads and writes itself, with no loop and no frames. A group
// exchanges a few kilobytes twice in every layer, and cannot spare the time that waking another thread takes.
class Pipe {
 public:
  // Takes over both, straight after the handshake.
  Pipe(SSL* connection, int descriptor, bool accepted);
  Pipe(const Pipe&) = delete;
  Pipe& operator=(const Pipe&) = delete;
  ~Pipe();

  // From any thread. Transfers then fail, at both ends.
  void shut_down() const;

  struct Transfer {
    Pipe* pipe = nullptr;
    std::span<const std::byte> out;
    std::span<std::byte> in;
  };
  // Makes all of them at once, so that two ends which both write cannot block each other. It spins for a
  // moment before it sleeps. Throws Error if a connection breaks.
  static void transfer(std::span<Transfer> transfers);

 private:
  bool advance(Transfer& transfer);
  std::size_t outcome(int result);

  SSL* connection_;
  int descriptor_;
  // The accepting end speaks first: until it has left its loop, that would swallow what it is sent.
  bool greeted_;
  short awaited_ = 0;  // For poll().
};

}  // namespace millrace::wire
