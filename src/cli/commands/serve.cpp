#include <sys/resource.h>
#include <unistd.h>
#include <nlohmann/json.hpp>

#include <csignal>

#include "api/gate.h"
#include "api/server.h"
#include "base/error.h"
#include "base/log.h"
#include "base/system.h"
#include "base/text.h"
#include "cli/command.h"
#include "cli/serve_flags.h"
#include "server/served_models.h"
#include "wire/local_workers.h"

namespace millrace::cli {
namespace {

using server::ModelSettings;
using server::OpenedModel;
using server::ServedModels;

std::vector<std::vector<std::string>> worker_arguments(const ServeFlags& flags, const wire::Address& join) {
  std::vector<std::vector<std::string>> all(flags.workers);
  for (int index = 0; index < flags.workers; ++index) {
    const int threads = flags.threads > 0 ? flags.threads : std::max(1, usable_cores() / flags.workers);
    all[index] = {"--join",
                  join.text(),
                  "--name",
                  std::format("local-{}", index),
                  "--threads",
                  std::to_string(threads),
                  "--beside-coordinator"};
    // If other machines may join, their workers must be able to reach the local workers too.
    if (flags.listen.is_wildcard()) {
      all[index].insert(all[index].end(), {"--listen", wire::Address{flags.listen.host, 0}.text()});
    }
    for (const auto& [flag, value] : {std::pair{"--memory", flags.memory},
                                      {"--kv-disk", flags.kv_disk},
                                      {"--kv-max-age", flags.kv_max_age}}) {
      if (!value.empty()) all[index].insert(all[index].end(), {flag, value});
    }
  }
  return all;
}

void show_how_to_join(const std::string& command, const wire::Address& address, const std::string& token) {
  if (environment("MILLRACE_TOKEN"))
    return log::info("to add a machine, with the same MILLRACE_TOKEN: {}", command);
  if (isatty(STDERR_FILENO) == 0) {
    return log::info("to add a machine, with MILLRACE_TOKEN set to what {} holds: {}",
                     wire::token_file().string(), command);
  }
  std::fprintf(stderr, "\nTo add a machine%s:\n  MILLRACE_TOKEN=%s %s\n\n",
               address.is_loopback() ? " (for another one, serve with --cluster-host 0.0.0.0)" : "",
               printable(token).c_str(), command.c_str());
}

// Every client and every link takes a descriptor, and the usual soft limit is 1024.
void raise_descriptor_limit() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = std::max(limit.rlim_cur, std::min<rlim_t>(limit.rlim_max, 65536));
  setrlimit(RLIMIT_NOFILE, &limit);
}

// Takes up the keys and models that the flags and the file give now. If the file is bad, nothing changes.
void reload(const ServeFlags& typed, const ServeFlags& running, api::Server& server, ServedModels& models,
            ModelSettings& defaults) try {
  if (typed.config.empty()) return server.read_keys_again(running.api);
  const ServeFlags fresh = resolve(typed);
  api::Options keys = running.api;
  keys.api_key = fresh.api.api_key;
  keys.api_keys = fresh.api.api_keys;
  keys.admins = fresh.api.admins;
  server.read_keys_again(keys);
  defaults = inherited_from(fresh.first);
  models.reload(fresh.models);
  log::info("read {} again; only its models and keys change without a restart", typed.config.string());
} catch (const Error& error) {
  log::error("{}; the settings from before still hold", error.what());
}

// A model that is added while the server runs starts from `defaults`. If there is a --config file, additions
// and removals are written to it.
server::Configuration configuration_of(const fs::path& config, const ModelSettings& defaults) {
  return {.read = [&defaults](const Json& request) { return with_settings(defaults, {request}); },
          .remember =
              [config](const Json& request) {
                if (!config.empty()) add_model_to_config(config, request);
              },
          .forget =
              [config](const std::string& name) {
                if (!config.empty()) remove_model_from_config(config, name);
              }};
}

void serve(const ServeFlags& typed) {
  const ServeFlags flags = resolve(typed);
  // A mistake in the API keys is reported before a model is downloaded. Keys in a named pipe are not checked
  // here, because a pipe can be read only once and the server must read it.
  if (!fs::is_fifo(flags.api.api_keys)) api::Gate(flags.api).check_at_start();
  const std::optional<std::string> known_token = wire::find_token();
  std::vector<OpenedModel> opened;
  std::vector<std::string> names;
  for (const ModelSettings& model : flags.models) {
    opened.push_back(server::open_model(model));
    names.push_back(model.name);
  }
  const std::string token = known_token ? *known_token : wire::create_token();

  raise_descriptor_limit();
  wire::Loop loop;
  std::function<std::string()> describe;
  coordinator::ClusterPort port(loop, wire::stretch(token), flags.listen, flags.pool, std::ref(describe));
  wire::LocalWorkers workers(loop, {}, token);
  ModelSettings defaults = inherited_from(flags.first);
  ServedModels models(loop, port, workers, configuration_of(flags.config, defaults));
  for (const OpenedModel& model : std::exchange(opened, {})) models.enlist(model);
  api::Server server(loop.context(), models, flags.api);
  describe = [&] { return dump_json(server.describe_cluster()); };
  for (std::vector<std::string>& arguments : worker_arguments(flags, port.local_address()))
    workers.add(std::move(arguments));
  log::info("serving {} with a context of {}{} tokens at {}; cluster port {}", join(names, ", "),
            flags.models.front().cluster.context_tokens == 0 ? "up to " : "",
            models.list().front()->served.context_tokens(), server.url(), port.public_address().text());
  show_how_to_join(models.join_command(), port.public_address(), token);

  wire::Timer farewell(loop);
  const auto stop = [&] {
    server.stop();
    farewell.after(0.1, [&] { loop.stop(); });  // The delay lets open streams hear of the stop.
  };
  bool draining = false;
  const bool had_terminal = isatty(STDERR_FILENO) != 0;
  loop.on_signals({SIGINT, SIGTERM, SIGHUP}, [&](int signal) {
    const bool terminal_has_closed = had_terminal && isatty(STDERR_FILENO) == 0;
    if (signal == SIGHUP && !terminal_has_closed) return reload(typed, flags, server, models, defaults);
    if (std::exchange(draining, true)) return stop();
    log::info("stopping once the open replies have ended; a second signal stops at once");
    server.drain(stop);
  });
  wire::wake_promptly();
  loop.run();
}

const Command kServe(10, [](CLI::App& millrace) {
  const auto flags = std::make_shared<ServeFlags>();
  CLI::App& app = *millrace.add_subcommand("serve", "Serve models across this machine and any that join");
  app.add_option("MODEL", flags->sources, "Each a Hugging Face name, a folder of safetensors or a GGUF file");
  app.add_option("--config", flags->config,
                 "A TOML file of these flags and the models; SIGHUP reads it again")
      ->type_name("FILE");
  add_serve_flags(app, *flags);
  app.footer(
      "With several models, --alias, --chat-template, --draft and --plan are for the first.\n\nExamples:\n"
      "  millrace serve HuggingFaceTB/SmolLM2-135M-Instruct --quantize q8_0\n"
      "  millrace serve model.gguf --cluster-host 0.0.0.0 --wait-for 3\n"
      "  millrace serve --config lab.toml");
  app.callback([flags, &app] {
    for (const CLI::Option* option : app.parse_order()) flags->typed.insert(option->get_single_name());
    serve(*flags);
  });
});

}  // namespace
}  // namespace millrace::cli
