#include "cli/cluster_text.h"

#include <cmath>
#include <ctime>
#include <format>
#include <nlohmann/json.hpp>

#include "base/units.h"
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

std::string ago(double unix_s) {
  return format_seconds(std::max(1.0, static_cast<double>(std::time(nullptr)) - unix_s)) + " ago";
}

// One bar for each minute's decode rate, and the hour's totals.
std::string history_line(const Json& history) {
  static const std::vector<std::string> kBars = {"▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"};
  constexpr std::size_t kPointsInMinute = 6;
  if (history.empty()) return {};
  std::vector<double> rates((history.size() + kPointsInMinute - 1) / kPointsInMinute);
  double prompt_tokens = 0;
  double cached_tokens = 0;
  for (std::size_t i = 0; i < history.size(); ++i) {
    rates[i / kPointsInMinute] = std::max(rates[i / kPointsInMinute], number(history[i], "/tokens_per_s"));
    prompt_tokens += number(history[i], "/prompt_tokens");
    cached_tokens += number(history[i], "/cached_tokens");
  }
  const double peak = std::ranges::max(rates);
  std::string bars;
  for (const double rate : rates) bars += kBars[peak > 0 ? std::lround(rate / peak * 7) : 0];
  return std::format("Last {} min: {} up to {:.1f} tokens/s; {:.0f} prompt tokens, {} of them cached\n",
                     rates.size(), bars, peak, prompt_tokens, percent(cached_tokens, prompt_tokens));
}

}  // namespace

std::string models_table(const Json& models) {
  std::vector<TableRow> rows = {{"MODEL", "KIND", "STATE", "CONTEXT", "CACHE HITS", "WORKERS", ""}};
  for (const Json& model : models) {
    rows.push_back(
        {words(model, "/model"), words(model, "/kind"), words(model, "/state"),
         std::format("{:.0f}", number(model, "/context")),
         percent(number(model, "/cache_hit_rate"), at(model, "/cache_hit_rate").is_number() ? 1 : 0),
         printable(join(model.at("workers").get<std::vector<std::string>>(), ", ")),
         words(model, "/detail")});
  }
  return table(rows);
}

std::string requests_table(const Json& requests) {
  if (requests.empty()) return "No request is open.\n";
  std::vector<TableRow> rows = {{"ID", "KEY", "MODEL", "STATE", "AGE", "PROMPT", "TIME LEFT", "OUTPUT"}};
  for (const Json& request : requests) {
    const bool knows_time = at(request, "/prompt_left_s").is_number();
    rows.push_back({words(request, "/id"), words(request, "/key").empty() ? "-" : words(request, "/key"),
                    words(request, "/model"),
                    words(request, "/state") + (at(request, "/batch") == true ? " (batch)" : ""),
                    format_seconds(number(request, "/age_s")),
                    std::format("{:.0f} of {:.0f}", number(request, "/prompt_tokens_done"),
                                number(request, "/prompt_tokens")),
                    knows_time ? format_seconds(number(request, "/prompt_left_s")) : "-",
                    std::format("{:.0f}", number(request, "/output_tokens"))});
  }
  return table(rows);
}

std::string cluster_text(const Json& cluster) {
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
  text += history_line(at(cluster, "/history"));
  text += "\n" + models_table(at(cluster, "/models"));

  std::vector<TableRow> workers = {
      {"WORKER", "LAYERS", "STATE", "DEVICE", "TOKENS/S", "KV", "BUSY", "HARVESTED", ""}};
  for (const Json& node : at(cluster, "/nodes"))
    workers.push_back(worker_row(node, at(cluster, "/models").size() > 1));
  for (const Json& absent : at(cluster, "/absent")) {
    workers.push_back({words(absent, "/name"), "-", words(absent, "/state"), "-", "-", "-", "-", "-",
                       std::format("{}: {}", ago(number(absent, "/since")), words(absent, "/reason"))});
  }
  text += "\n" + (workers.size() > 1 ? table(workers) : "No worker has joined.\n");

  std::vector<TableRow> events;
  for (const Json& event : at(cluster, "/events")) {
    events.push_back({ago(number(event, "/time")), words(event, "/kind"), words(event, "/worker"),
                      words(event, "/detail")});
  }
  if (events.size() > kEventsShown) events.erase(events.begin(), events.end() - kEventsShown);
  return events.empty() ? text : text + "\n" + table(events);
}

}  // namespace millrace::cli
