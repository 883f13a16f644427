#include "import/cache.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <memory>
#include <set>

#include "base/error.h"
#include "base/json.h"
#include "base/text.h"
#include "base/units.h"
#include "cli/command.h"
#include "cli/server_flags.h"

namespace millrace::cli {
namespace {

using import::CacheEntry;
using Entries = std::vector<CacheEntry>;

struct CacheFlags {
  std::vector<std::string> names;
  std::string older_than;
  bool all = false;
  bool parts = false;
  bool dry_run = false;
  bool clears = false;
  bench::ServerAddress address{.timeout_s = 10};
  bool json = false;
};

std::string_view kind_name(const CacheEntry& entry) {
  if (entry.kind == CacheEntry::Kind::kPart) return "part";
  if (entry.kind == CacheEntry::Kind::kConversations) return "kv";
  return entry.kind == CacheEntry::Kind::kImport ? "import" : "download";
}

double total_bytes(const Entries& entries) {
  double bytes = 0;
  for (const CacheEntry& entry : entries) bytes += static_cast<double>(entry.bytes);
  return bytes;
}

void print_json(const Entries& entries) {
  Json list = Json::array();
  for (const CacheEntry& entry : entries) {
    list.push_back({{"kind", kind_name(entry)},
                    {"name", entry.name},
                    {"path", entry.path.string()},
                    {"bytes", entry.bytes},
                    {"idle_s", entry.idle_s}});
  }
  print(dump_json({{"entries", list}, {"bytes", static_cast<std::uint64_t>(total_bytes(entries))}}) + '\n');
}

// All parts are summed up in one row, because a worker has hundreds of them.
void print_table(Entries entries) {
  if (entries.empty()) return;
  const auto tail = std::ranges::stable_partition(
      entries, [](const CacheEntry& entry) { return entry.kind != CacheEntry::Kind::kPart; });
  if (const Entries parts(tail.begin(), tail.end()); !parts.empty()) {
    entries.erase(tail.begin(), tail.end());
    entries.push_back({.kind = CacheEntry::Kind::kPart,
                       .name = std::format("{} pieces of models, sent to workers here", parts.size()),
                       .bytes = static_cast<std::uint64_t>(total_bytes(parts)),
                       .idle_s = std::ranges::min(parts, {}, &CacheEntry::idle_s).idle_s});
  }
  print(std::format("{:<9} {:>9}  {:<13} {}\n", "KIND", "SIZE", "LAST USED", "NAME"));
  for (const CacheEntry& entry : entries) {
    const int days = static_cast<int>(entry.idle_s / 86400);
    const std::string used = days == 0 ? "today" : days == 1 ? "yesterday" : std::format("{} days ago", days);
    print(std::format("{:<9} {:>9}  {:<13} {}\n", kind_name(entry),
                      format_bytes(static_cast<double>(entry.bytes)), used, printable(entry.name)));
  }
}

void list(const CacheFlags& flags) {
  const Entries entries = import::list_cache();
  if (flags.json) return print_json(entries);
  print_table(entries);
  print(entries.empty() ? "The cache is empty.\n"
                        : std::format("{} in all.\n", format_bytes(total_bytes(entries))));
}

// Slashes and dashes count as equal, because an import is named after its repository with a dash for the
// slash.
bool matches(const CacheEntry& entry, std::string text) {
  std::string name = lower(entry.name);
  text = lower(text);
  std::ranges::replace(name, '/', '-');
  std::ranges::replace(text, '/', '-');
  return entry.kind != CacheEntry::Kind::kPart && !text.empty() && name.find(text) != std::string::npos;
}

void prune(const CacheFlags& flags) {
  const bool picked = !flags.names.empty() || flags.parts;
  const double least_idle_s = !flags.older_than.empty() ? parse_seconds(flags.older_than, "--older-than")
                              : picked || flags.all     ? 0
                                                        : 30 * 86400;
  Entries entries = import::list_cache();
  for (const std::string& name : flags.names) {
    if (std::ranges::any_of(entries, [&](const CacheEntry& entry) { return matches(entry, name); })) continue;
    throw InputError("nothing in the cache has '{}' in its name; see `millrace cache`", printable(name));
  }
  std::erase_if(entries, [&](const CacheEntry& entry) {
    const bool named =
        std::ranges::any_of(flags.names, [&](const std::string& name) { return matches(entry, name); });
    // Other programs may have come to rely on a download, so age alone never removes one.
    const bool wanted = picked ? named || (flags.parts && entry.kind == CacheEntry::Kind::kPart)
                               : flags.all || entry.kind != CacheEntry::Kind::kDownload;
    return !wanted || entry.idle_s < least_idle_s;
  });
  if (!flags.dry_run) std::ranges::for_each(entries, import::remove_entry);
  if (flags.json) return print_json(entries);
  print_table(entries);
  print(entries.empty() ? "Nothing to remove.\n"
                        : std::format("{} {}.\n", flags.dry_run ? "Would free" : "Freed",
                                      format_bytes(total_bytes(entries))));
}

// Shows or clears what the workers of a running cluster have stored.
void conversations(const CacheFlags& flags) {
  bench::Client client(flags.address);
  const Json nodes = parse_json(client.get("/cluster"), "/cluster").at("nodes");
  if (flags.clears) client.post("/conversations/clear", "{}");
  Json workers = Json::array();
  std::set<std::string> listed;  // /cluster lists a worker once for each of its models.
  std::string text = std::format("{:>9} {:>9}  {}\n", flags.clears ? "FREED" : "STORED", "LIMIT", "WORKER");
  for (const Json& node : nodes) {
    const std::string name = node.value("name", "");
    if (!listed.insert(name).second) continue;
    const auto bytes = node.value<std::uint64_t>("stored_bytes", 0);
    const auto limit = node.value<std::uint64_t>("store_limit_bytes", 0);
    workers.push_back({{"name", name}, {"bytes", bytes}, {"limit_bytes", limit}});
    text += std::format("{:>9} {:>9}  {}\n", format_bytes(static_cast<double>(bytes)),
                        limit > 0 ? format_bytes(static_cast<double>(limit)) : "off", printable(name));
  }
  print(flags.json ? dump_json({{"workers", workers}}) + '\n' : text);
}

const Command kCache(71, [](CLI::App& app) {
  const auto flags = std::make_shared<CacheFlags>();
  CLI::App* cache = app.add_subcommand("cache", "List or prune cached models and conversations");
  cache->require_subcommand(0, 1);
  CLI::App* listing = cache->add_subcommand("list", "Show what is cached (the default)");
  CLI::App* pruning =
      cache->add_subcommand("prune", "Remove what is named, or else imports and parts unused for 30 days");
  CLI::App* stored =
      cache->add_subcommand("conversations", "Show what each worker of a running cluster has stored");
  stored->add_flag("--clear", flags->clears, "Remove them from every worker");
  add_server_flags(*stored, flags->address);
  for (CLI::App* command : {cache, listing, pruning, stored})
    command->add_flag("--json", flags->json, "Print JSON");
  CLI::Option* names = pruning->add_option("NAME", flags->names, "Remove what has this in its name");
  CLI::Option* parts =
      pruning->add_flag("--parts", flags->parts, "Remove the parts that workers here were sent");
  pruning->add_flag("--all", flags->all, "Remove everything, Millrace's downloads included")
      ->excludes(names)
      ->excludes(parts);
  pruning->add_option("--older-than", flags->older_than, "Keep what was used within this time, such as 7d");
  pruning->add_flag("--dry-run", flags->dry_run, "Only show what would be removed");
  cache->footer(
      "Examples:\n  millrace cache\n  millrace cache prune distilbert/distilgpt2\n  millrace cache prune "
      "--older-than 7d\n  millrace cache conversations --clear");
  cache->callback([flags, pruning, stored] {
    if (stored->parsed()) return conversations(*flags);
    pruning->parsed() ? prune(*flags) : list(*flags);
  });
});

}  // namespace
}  // namespace millrace::cli
