#include "harvest/manager/mps.h"

#include <cstdio>
#include <format>
#include <iterator>
#include <memory>
#include <sstream>
#include <vector>

#include "base/files.h"
#include "base/system.h"

namespace millrace::harvest {
namespace {

// Returns the numbers in the reply. `order` holds only words and numbers of our own.
std::vector<int> tell_control(const std::string& order) {
  const std::string command = std::format("echo {} | timeout 20 nvidia-cuda-mps-control", order);
  // NOLINTNEXTLINE(bugprone-command-processor): the command holds no text from outside.
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> reply(popen(command.c_str(), "r"), pclose);
  std::string text(4096, '\0');
  text.resize(reply ? std::fread(text.data(), 1, text.size(), reply.get()) : 0);
  std::istringstream words(text);
  return {std::istream_iterator<int>(words), {}};
}

}  // namespace

bool mps_is_running() {
  std::error_code unreadable;
  return fs::exists(fs::path(environment("CUDA_MPS_PIPE_DIRECTORY").value_or("/tmp/nvidia-mps")) / "control",
                    unreadable);
}

bool terminate_mps_clients(std::span<const pid_t> clients) {
  if (clients.empty()) return true;
  const std::vector<int> servers = tell_control("get_server_list");
  for (const int server : servers) {
    for (const pid_t client : clients) tell_control(std::format("terminate_client {} {}", server, client));
  }
  return !servers.empty();
}

}  // namespace millrace::harvest
