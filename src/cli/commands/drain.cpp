#include <nlohmann/json.hpp>
#include <thread>

#include "base/error.h"
#include "base/system.h"
#include "base/text.h"
#include "cli/command.h"
#include "cli/server_flags.h"

namespace millrace::cli {
namespace {

constexpr double kLongestDrainS = 70;  // A worker gives up on a drain after 60 s.

struct DrainFlags {
  bench::ServerAddress address{.timeout_s = 10};
  std::string worker;
  bool json = false;
};

void run_drain(const DrainFlags& flags) {
  bench::Client client(flags.address);
  const std::string answer = client.post("/workers/drain", dump_json({{"worker", flags.worker}}));
  const auto is_present = [&] {
    const Json nodes = parse_json(client.get("/cluster"), "/cluster").at("nodes");
    return std::ranges::any_of(
        nodes, [&](const Json& node) { return lower(node.value("name", "")) == lower(flags.worker); });
  };
  for (const double end_s = monotonic_seconds() + kLongestDrainS; is_present();) {
    if (monotonic_seconds() > end_s)
      throw Error("{} is still in the cluster, or has been started again", printable(flags.worker));
    std::this_thread::sleep_for(std::chrono::milliseconds(200));
  }
  print(flags.json ? answer + '\n' : printable(flags.worker) + " has left the cluster\n");
}

const Command kDrain(37, [](CLI::App& app) {
  const auto flags = std::make_shared<DrainFlags>();
  CLI::App& command =
      *app.add_subcommand("drain", "Move a worker's work elsewhere, and wait until it has exited");
  command.add_option("NAME", flags->worker, "As `millrace status` shows it")->required();
  add_server_flags(command, flags->address);
  command.add_flag("--json", flags->json, "Print JSON");
  command.footer("Example:\n  millrace drain laptop");
  command.callback([flags] { run_drain(*flags); });
});

}  // namespace
}  // namespace millrace::cli
