#pragma once

#include <filesystem>
#include <optional>

#include "harvest/client/descriptor.h"

// The sockets of the manager and of the keepers, each in its own folder. A connection carries one request, of
// one byte, and one byte back. Both ends refuse a peer that belongs to another user.
namespace millrace::harvest {

enum class Message : char {
  kAttach = 'a',  // Carries a stage's board. The stage is attached for as long as the connection lasts.
  kSync = 's',    // Asks the manager to act on what is new in the store, and to bring the store up to date.
  // kEnd and kCancel go to a keeper, to end or cancel its task. kAttach, when sent to a keeper, offers it a
  // slot for as long as the connection lasts.
  kEnd = 'e',
  kCancel = 'c',
  kDone = 'd',
  kRefused = 'r',
};

// A message, and the file descriptor that came with it, if any.
struct Received {
  Message message;
  Descriptor file;
};

// Where this host's manager keeps its socket, queue and logs. It is named after the host, since a cluster's
// machines often share one home folder.
std::filesystem::path harvest_directory();

// None of these four functions blocks. Each gives an empty result or false if there is no peer.
Descriptor connect_in(const std::filesystem::path& directory);
Descriptor accept_peer(const Descriptor& listener);
bool send_message(const Descriptor& socket, Message message, int file = -1);
std::optional<Received> receive_message(const Descriptor& socket);

// Replaces any socket that a dead manager left. Throws Error.
Descriptor listen_in(const std::filesystem::path& directory);

bool has_hung_up(const Descriptor& socket);

// Returns zero if the peer is in a process namespace that this process cannot see.
int peer_pid(const Descriptor& socket);

}  // namespace millrace::harvest
