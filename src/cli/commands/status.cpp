#include <nlohmann/json.hpp>

#include <ctime>

#include "base/error.h"
#include "base/text.h"
#include "base/units.h"
#include "cli/command.h"
#include "cli/server_flags.h"
#include "cli/table.h"

namespace millrace::cli {
namespace {

constexpr std::size_t kEventsShown = 5;

Json at(const Json& json, const char* pointer) {
  const Json::json_pointer path(pointer);
  return json.contains(path) ? json[path] : Json();
}

double number(const Json& json, const char* pointer) {
  const Json value = at(json, pointer);
  return value.is_number() ? value.get<double>() : 0;
}

std::string words(const Json& json, const char* pointer) {
  const Json value = at(json, pointer);
  return value.is_string() ? printable(value.get<std::string>()) : "";
}

std::string percent(double part, double whole) {
  return whole > 0 ? std::format("{:.0f}%", 100 * part / whole) : "-";
}

std::string note_of(const Json& node, bool names_model) {
  std::string note = at(node, "/bottleneck") == true ? "bottleneck" : words(node, "/reason");
  if (at(node, "/transfer").is_object()) {
    note = std::format("fetching from {}: {}, {} left", words(node, "/transfer/source"),
                       percent(number(node, "/transfer/done_bytes"), number(node, "/transfer/total_bytes")),
                       format_seconds(number(node, "/transfer/left_s")));
  }
  return names_model && at(node, "/layers").is_array()
             ? words(node, "/model") + (note.empty() ? "" : ": " + note)
             : note;
}

TableRow worker_row(const Json& node, bool names_model) {
  const double all_s = number(node, "/busy_s") + number(node, "/harvested_s") + number(node, "/idle_s");
  return {words(node, "/name"),
          at(node, "/layers").is_array()
              ? std::format("[{}, {})", number(node, "/layers/0"), number(node, "/layers/1"))
              : "-",
          words(node, "/state"),
          words(node, "/device"),
          std::format("{:.0f}", number(node, "/tokens_per_s")),
          percent(number(node, "/kv_blocks_used"), number(node, "/kv_blocks")),
          percent(number(node, "/busy_s"), all_s),
          percent(number(node, "/harvested_s"), all_s),
          note_of(node, names_model)};
}

std::string describe(const Json& cluster) {
  const std::string detail = words(cluster, "/detail");
  std::string text = std::format("{}: {}{}\n", words(cluster, "/model"), words(cluster, "/state"),
                                 detail.empty() ? "" : " (" + detail + ")");
  text += std::format(
      "Decode tokens/s: {:.1f} now, {:.1f} predicted for this load and {:.1f} at full load\nRequests: {} "
      "running, {} waiting\n",
      number(cluster, "/measured/decode_tokens_per_s"),
      number(cluster, "/predicted/current_load_tokens_per_s"),
      number(cluster, "/predicted/decode_tokens_per_s"), number(cluster, "/requests/running"),
      number(cluster, "/requests/waiting"));
  if (at(cluster, "/latency/token_gap_s").is_object()) {
    text += std::format("Mean latency: {} to the first token, {} between tokens\n",
                        format_seconds(number(cluster, "/latency/ttft_s/mean")),
                        format_seconds(number(cluster, "/latency/token_gap_s/mean")));
  }

  std::vector<TableRow> workers = {
      {"WORKER", "LAYERS", "STATE", "DEVICE", "TOKENS/S", "KV", "BUSY", "HARVESTED", ""}};
  for (const Json& node : at(cluster, "/nodes"))
    workers.push_back(worker_row(node, at(cluster, "/models").size() > 1));
  text += "\n" + (workers.size() > 1 ? table(workers) : "No worker has joined.\n");

  std::vector<TableRow> events;
  for (const Json& event : at(cluster, "/events")) {
    const double age_s = std::max(1.0, static_cast<double>(std::time(nullptr)) - number(event, "/time"));
    events.push_back({format_seconds(age_s) + " ago", words(event, "/kind"), words(event, "/worker"),
                      words(event, "/detail")});
  }
  if (events.size() > kEventsShown) events.erase(events.begin(), events.end() - kEventsShown);
  return events.empty() ? text : text + "\n" + table(events);
}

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
      "The exit status is 1 unless the cluster is serving.\n\nExamples:\n"
      "  millrace status\n"
      "  millrace status --export > cluster.toml");
  command.callback([address, json, toml] {
    bench::Client client(*address);
    if (toml->count() > 0) return print(client.get("/cluster.toml"));
    const Json cluster = parse_json(client.get("/cluster"), "/cluster");
    print(json->count() > 0 ? dump_json(cluster, 2) + "\n" : describe(cluster));
    if (words(cluster, "/state") != "serving") throw CLI::RuntimeError(1);
  });
});

}  // namespace
}  // namespace millrace::cli
