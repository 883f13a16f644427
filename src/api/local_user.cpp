#include "api/local_user.h"

#ifdef __linux__
#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cstring>
#endif

namespace millrace::api {

#ifdef __linux__

// The kernel's socket diagnostics look up the one socket that has this one's addresses the other way round.
std::optional<uid_t> user_at_other_end(int socket) {
  struct {
    nlmsghdr header;
    inet_diag_req_v2 body;
  } question{{sizeof question, SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST}, {.sdiag_protocol = IPPROTO_TCP}};
  inet_diag_sockid& wanted = question.body.id;
  wanted.idiag_cookie[0] = wanted.idiag_cookie[1] = INET_DIAG_NOCOOKIE;
  const auto read_end = [&](auto get_name, __be16& port, void* address) {
    union {
      sockaddr any;
      sockaddr_in v4;
      sockaddr_in6 v6;
    } name{};
    socklen_t size = sizeof name;
    if (get_name(socket, &name.any, &size) != 0) return false;
    const bool is_v4 = (question.body.sdiag_family = name.any.sa_family) == AF_INET;
    port = is_v4 ? name.v4.sin_port : name.v6.sin6_port;
    is_v4 ? std::memcpy(address, &name.v4.sin_addr, sizeof(in_addr))
          : std::memcpy(address, &name.v6.sin6_addr, sizeof(in6_addr));
    return true;
  };
  if (!read_end(getpeername, wanted.idiag_sport, wanted.idiag_src) ||
      !read_end(getsockname, wanted.idiag_dport, wanted.idiag_dst))
    return std::nullopt;

  struct {
    nlmsghdr header;
    inet_diag_msg body;
  } answer{};
  const int kernel = ::socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG);
  const bool is_answered = send(kernel, &question, sizeof question, 0) > 0 &&
                           recv(kernel, &answer, sizeof answer, MSG_DONTWAIT) == sizeof answer &&
                           answer.header.nlmsg_type == SOCK_DIAG_BY_FAMILY;
  close(kernel);
  // A closed socket has no inode, and seems to be root's. A listening one has no other end.
  const bool is_open = answer.body.idiag_inode != 0 && answer.body.id.idiag_dport == wanted.idiag_dport;
  return is_answered && is_open ? std::optional(answer.body.idiag_uid) : std::nullopt;
}

#else

std::optional<uid_t> user_at_other_end(int /*socket*/) { return std::nullopt; }

#endif

}  // namespace millrace::api
