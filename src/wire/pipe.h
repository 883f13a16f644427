#pragma once

#include <openssl/types.h>

#include <cstddef>
#include <span>

namespace millrace::wire {

// An authenticated connection that one thread reads and writes itself, with no loop and no frames. A group
// exchanges a few kilobytes twice in every layer, and cannot spare the time that waking another thread takes.
class Pipe {
 public:
  // Takes ownership of `connection` and `descriptor`, straight after the handshake.
  Pipe(SSL* connection, int descriptor, bool accepted);
  Pipe(const Pipe&) = delete;
  Pipe& operator=(const Pipe&) = delete;
  ~Pipe();

  // Makes all transfers fail, at both ends. Any thread may call this.
  void shut_down() const;

  // The bytes to write to one pipe, and the buffer to fill from it.
  struct Transfer {
    Pipe* pipe = nullptr;
    std::span<const std::byte> out;
    std::span<std::byte> in;
  };
  // Carries out all the transfers at once, so that two ends which both write cannot block each other. It
  // spins for a moment before it sleeps. Throws Error if a connection breaks.
  static void transfer(std::span<Transfer> transfers);

 private:
  bool advance(Transfer& transfer);
  std::size_t outcome(int result);

  SSL* connection_;
  int descriptor_;
  // The accepting end sends one byte first, and the connecting end writes nothing until that arrives. Bytes
  // sent earlier could be swallowed by the accepting end's event loop, before it has detached the channel.
  bool greeted_;
  short awaited_ = 0;  // The poll() events that the last advance() was blocked on.
};

}  // namespace millrace::wire
