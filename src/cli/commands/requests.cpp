#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/text.h"
#include "cli/cluster_text.h"
#include "cli/command.h"
#include "cli/server_flags.h"

namespace millrace::cli {
namespace {

struct RequestsFlags {
  bench::ServerAddress address{.timeout_s = 10};
  std::string cancelled;
  bool json = false;
};

void run_requests(const RequestsFlags& flags) {
  bench::Client client(flags.address);
  if (flags.cancelled.empty()) {
    const Json body = parse_json(client.get("/requests"), "/requests");
    return print(flags.json ? dump_json(body) + '\n' : requests_table(body.at("requests")));
  }
  if (!std::ranges::all_of(flags.cancelled,
                           [](unsigned char c) { return std::isalnum(c) != 0 || c == '-' || c == '_'; }))
    throw InputError("'{}' is not the id of a request", printable(flags.cancelled));
  const std::string answer = client.remove("/requests/" + flags.cancelled);
  print(flags.json ? answer + '\n' : flags.cancelled + ": cancelled\n");
}

const Command kRequests(36, [](CLI::App& app) {
  const auto flags = std::make_shared<RequestsFlags>();
  CLI::App& command = *app.add_subcommand("requests", "Show a running server's open requests, or cancel one");
  command.add_option("--cancel", flags->cancelled, "End the request that has this id")->type_name("ID");
  add_server_flags(command, flags->address);
  command.add_flag("--json", flags->json, "Print JSON");
  command.footer("Examples:\n  millrace requests\n  millrace requests --cancel chatcmpl-0123");
  command.callback([flags] { run_requests(*flags); });
});

}  // namespace
}  // namespace millrace::cli
