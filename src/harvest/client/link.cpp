#include "harvest/client/link.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <cstring>

#include "base/error.h"
#include "base/files.h"
#include "base/system.h"

namespace millrace::harvest {
namespace {

// Names the socket through its open folder, as a socket's path may hold only 107 bytes.
class Address {
 public:
  explicit Address(const fs::path& directory) : folder_(open(directory.c_str(), O_PATH | O_CLOEXEC)) {
    std::format_to(address_.sun_path, "/proc/self/fd/{}/manager.sock", folder_.get());
  }
  [[nodiscard]] const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&address_); }
  [[nodiscard]] const char* path() const { return address_.sun_path; }

 private:
  Descriptor folder_;
  sockaddr_un address_{.sun_family = AF_UNIX};
};

Descriptor make_socket() {
  return Descriptor(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
}

ucred peer_of(const Descriptor& socket) {
  ucred peer{.uid = static_cast<uid_t>(-1)};
  socklen_t size = sizeof peer;
  getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size);
  return peer;
}

Descriptor if_same_user(Descriptor socket) {
  return peer_of(socket).uid == geteuid() ? std::move(socket) : Descriptor();
}

// One byte, with room for one descriptor beside it.
struct Packet {
  Message message = Message::kDone;
  iovec bytes{&message, 1};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
  msghdr header{.msg_iov = &bytes, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof control};
};

}  // namespace

fs::path harvest_directory() { return state_directory() / "harvest" / host_name(); }

Descriptor connect_in(const fs::path& directory) {
  Descriptor socket = make_socket();
  if (connect(socket.get(), Address(directory).get(), sizeof(sockaddr_un)) != 0) return Descriptor();
  return if_same_user(std::move(socket));
}

Descriptor accept_peer(const Descriptor& listener) {
  return if_same_user(Descriptor(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK)));
}

bool send_message(const Descriptor& socket, Message message, int file) {
  Packet packet{.message = message};
  if (file >= 0) {
    cmsghdr* rights = CMSG_FIRSTHDR(&packet.header);
    rights->cmsg_len = CMSG_LEN(sizeof file);
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(rights), &file, sizeof file);
  } else {
    packet.header.msg_controllen = 0;
  }
  return sendmsg(socket.get(), &packet.header, MSG_NOSIGNAL) == 1;
}

std::optional<Received> receive_message(const Descriptor& socket) {
  Packet packet;
  if (recvmsg(socket.get(), &packet.header, MSG_CMSG_CLOEXEC) != 1) return std::nullopt;
  int file = -1;
  const cmsghdr* rights = CMSG_FIRSTHDR(&packet.header);
  if (rights != nullptr && rights->cmsg_type == SCM_RIGHTS)
    std::memcpy(&file, CMSG_DATA(rights), sizeof file);
  return Received{packet.message, Descriptor(file)};
}

Descriptor listen_in(const fs::path& directory) {
  const Address address(directory);
  unlink(address.path());
  Descriptor socket = make_socket();
  if (bind(socket.get(), address.get(), sizeof(sockaddr_un)) != 0 || listen(socket.get(), SOMAXCONN) != 0) {
    throw Error("cannot listen in {}: {}", directory.string(), std::strerror(errno));
  }
  return socket;
}

bool has_hung_up(const Descriptor& socket) {
  pollfd file{socket.get(), POLLRDHUP, 0};
  return poll(&file, 1, 0) > 0;
}

int peer_pid(const Descriptor& socket) { return peer_of(socket).pid; }

}  // namespace millrace::harvest
