#include "cli/serve_flags.h"

#include <regex>

#include "base/error.h"
#include "base/system.h"
#include "base/text.h"
#include "base/units.h"
#include "cli/remembered.h"
#include "server/served_models.h"

namespace millrace::cli {
namespace {

// Returns the origin as a browser writes it.
std::string checked_origin(const std::string& typed) {
  std::smatch parts;
  const std::string origin = lower(trim(typed));
  static const std::regex kOrigin(
      R"((https://[\w.-]+):443/?|(http://[\w.-]+):80/?|([a-z][a-z0-9+.-]*://[\w.:\[\]-]+)/?)");
  if (!std::regex_match(origin, parts, kOrigin))
    throw InputError("--cors-origin: '{}' is not one site's origin, such as https://chat.example.org",
                     printable(typed));
  return parts.str(1) + parts.str(2) + parts.str(3);
}

void add_cluster_flags(CLI::App& app, ServeFlags& flags) {
  app.option_defaults()->group("Cluster");
  app.add_option("--workers", flags.workers, "Local workers to start; several form one pipeline")
      ->check(CLI::Range(0, 256))
      ->capture_default_str();
  app.add_option("--wait-for", flags.wait_for, "Plan once this many workers have joined")
      ->check(CLI::Range(1, cluster::kMaxMachines));
  app.add_option("--threads", flags.threads, "For each local worker (default: the cores, shared out)")
      ->check(CLI::Range(1, 512));
  app.add_option("--memory", flags.memory, "For each local worker's weights and KV")->type_name("SIZE");
  app.add_option(
         "--kv-disk", flags.kv_disk,
         "For each local worker's conversations on disk; 0 for none (default: a quarter of what is free)")
      ->type_name("SIZE");
  app.add_option("--kv-max-age", flags.kv_max_age, "How long they keep an unused conversation (default: 7d)")
      ->type_name("TIME");
  app.add_option("--cluster-host", flags.listen.host, "Where workers join; 0.0.0.0 for other machines")
      ->capture_default_str();
  app.add_option("--cluster-port", flags.listen.port, "0 takes any free port")
      ->check(CLI::Range(0, 65535))
      ->capture_default_str();
  app.add_option("--max-wait", flags.max_wait,
                 "How long an absent machine is waited for, and a request that needs it waits")
      ->type_name("TIME")
      ->capture_default_str();
}

void add_api_flags(CLI::App& app, ServeFlags& flags) {
  app.option_defaults()->group("API");
  app.add_option("--host", flags.api.host, "Where clients connect")->capture_default_str();
  app.add_option("--port", flags.api.port, "0 takes any free port")
      ->check(CLI::Range(0, 65535))
      ->capture_default_str();
  app.add_option("--api-key", flags.api.api_key, "Guards every route but /health (or set MILLRACE_API_KEY)")
      ->type_name("KEY");
  app.add_option("--api-keys", flags.api.api_keys, "The same for several users: a line 'NAME KEY' for each")
      ->type_name("FILE");
  app.add_option("--admin", flags.api.admins,
                 "Let the key of this name change the models and see all usage; may be repeated")
      ->type_name("NAME")
      ->allow_extra_args(false);
  app.add_option("--batches", flags.api.batches,
                 "Where uploads and batches are kept (default: in the state folder)")
      ->type_name("FILE");
  app.add_option("--cors-origin", flags.api.cors_origins,
                 "Let this site's pages call the API; may be repeated")
      ->type_name("ORIGIN")
      ->allow_extra_args(false);
  app.add_flag("--allow-unauthenticated", flags.api.allow_unauthenticated,
               "Serve beyond loopback without a key");
  app.add_option("--tls-cert", flags.api.tls_certificate, "Serve HTTPS with this PEM certificate chain")
      ->type_name("FILE");
  app.add_option("--tls-key", flags.api.tls_key, "The certificate's private key")->type_name("FILE");
  app.add_flag_callback(
      "--no-keep-alive", [&flags] { flags.api.keep_alive = false; },
      "Send no empty events in a silent stream");
}

// If the model has a --plan file, takes the context and the KV type from it, unless the user has set them.
server::ModelSettings with_planned_settings(const server::ModelSettings& model) {
  server::ModelSettings planned = model;
  CLI::App command;
  add_model_flags(command, planned);
  std::vector<std::string> unset;
  if (model.cluster.context_tokens == 0) unset.emplace_back("context");
  if (model.cluster.kv_type == "auto") unset.emplace_back("kv-type");
  recall_settings(command, model.cluster.forced_plan, unset);
  return planned;
}

}  // namespace

void add_serve_flags(CLI::App& command, ServeFlags& flags) {
  add_model_flags(command, flags.first);
  add_cluster_flags(command, flags);
  add_api_flags(command, flags);
}

ServeFlags resolve(ServeFlags flags) {
  ConfigFile config = flags.config.empty() ? ConfigFile{} : read_config(flags.config);
  for (const std::string& name : flags.typed) config.server.values.erase(name);
  CLI::App server("the server");
  add_serve_flags(server, flags);
  apply_settings(server, config.server);

  if (!flags.memory.empty()) parse_bytes(flags.memory, "--memory");
  if (!flags.kv_disk.empty()) parse_bytes_or_zero(flags.kv_disk, "--kv-disk");
  if (!flags.kv_max_age.empty()) parse_seconds(flags.kv_max_age, "--kv-max-age");
  if (flags.api.api_key.empty()) flags.api.api_key = environment("MILLRACE_API_KEY").value_or("");
  for (std::string& origin : flags.api.cors_origins) origin = checked_origin(origin);
  if (flags.api.batches.empty()) flags.api.batches = state_directory() / "batches.sqlite";
  flags.api.usage = state_directory() / "usage.sqlite";
  flags.pool = {.wait_for = flags.wait_for > 0 ? flags.wait_for : std::max(1, flags.workers),
                .local_workers = flags.workers,
                .max_wait_s = parse_seconds(flags.max_wait, "--max-wait")};
  // Weights stay on the hub only if other machines may join. A machine that serves alone needs the whole file
  // anyway, and other programs can then use the download too.
  flags.first.stays_on_hub = flags.pool.wait_for > flags.workers || !flags.listen.is_loopback();

  std::vector<Settings> models;
  models.reserve(flags.sources.size() + config.models.size());
  for (const std::string& source : flags.sources) models.push_back({{{"source", source}}});
  models.insert(models.end(), config.models.begin(), config.models.end());
  if (models.empty()) throw InputError("MODEL is required, or a --config file with a [[models]] table");
  for (const Settings& model : models) {
    const server::ModelSettings defaults = flags.models.empty() ? flags.first : inherited_from(flags.first);
    flags.models.push_back(with_planned_settings(with_settings(defaults, model)));
  }
  server::require_distinct_names(flags.models);
  return flags;
}

}  // namespace millrace::cli
