#include <nlohmann/json.hpp>

#include "base/error.h"
#include "cli/cluster_text.h"
#include "cli/command.h"
#include "cli/server_flags.h"

namespace millrace::cli {
namespace {

const Command kStatus(35, [](CLI::App& app) {
  const auto address = std::make_shared<bench::ServerAddress>();
  address->timeout_s = 10;
  CLI::App& command = *app.add_subcommand("status", "Show what a running cluster is doing");
  add_server_flags(command, *address);
  auto* json = command.add_flag("--json", "Print /cluster");
  auto* toml =
      command.add_flag("--export", "Print a cluster file of the workers as measured, for `millrace plan`")
          ->excludes(json);
  command.footer(
      "The exit status is 1 unless every model is served.\n\nExamples:\n"
      "  millrace status\n"
      "  millrace status --export > cluster.toml");
  command.callback([address, json, toml] {
    bench::Client client(*address);
    if (toml->count() > 0) return print(client.get("/cluster.toml"));
    const Json cluster = parse_json(client.get("/cluster"), "/cluster");
    print(json->count() > 0 ? dump_json(cluster, 2) + "\n" : cluster_text(cluster));
    const auto takes_requests = [](const Json& model) {
      return model["state"] == "serving" || model["state"] == "sleeping";
    };
    if (!std::ranges::all_of(cluster.at("models"), takes_requests)) throw CLI::RuntimeError(1);
  });
});

}  // namespace
}  // namespace millrace::cli
