#include <sys/resource.h>
#include <unistd.h>
#include <nlohmann/json.hpp>

#include <csignal>
#include <regex>

#include "api/gate.h"
#include "api/server.h"
#include "base/error.h"
#include "base/log.h"
#include "base/system.h"
#include "base/text.h"
#include "base/units.h"
#include "cli/command.h"
#include "cli/group_flag.h"
#include "cli/passage_flags.h"
#include "cli/remembered.h"
#include "cli/served_models.h"
#include "wire/local_workers.h"

namespace millrace::cli {
namespace {

struct ServeFlags {
  std::vector<std::string> models;
  ModelFlags first;
  wire::Address listen{"127.0.0.1", 7070};
  int workers = 1;
  int wait_for = 0;
  int threads = 0;
  std::string memory;
  std::string objective = "balanced";
  std::string activations = "32";
  bool no_speculation = false;
  api::Options api;
};

ModelFlags first_model(const ServeFlags& flags) {
  ModelFlags first = flags.first;
  first.name = flags.models.front();
  coordinator::Options& options = first.cluster;
  options.local_workers = flags.workers;
  options.wait_for = flags.wait_for > 0 ? flags.wait_for : std::max(1, flags.workers);
  options.objective = plan::kObjectives.at(flags.objective);
  options.activation_bits = flags.activations == "auto" ? 0 : std::stoi(flags.activations);
  if (flags.no_speculation) options.scheduling.max_drafts = 0;
  // A machine that serves alone needs the whole file, and other programs can then use it too.
  first.stays_on_hub = options.wait_for > flags.workers || !flags.listen.is_loopback();
  return first;
}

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
    // Workers on other machines must be able to reach these too.
    if (flags.listen.is_wildcard()) {
      all[index].insert(all[index].end(), {"--listen", wire::Address{flags.listen.host, 0}.text()});
    }
    if (!flags.memory.empty()) all[index].insert(all[index].end(), {"--memory", flags.memory});
  }
  return all;
}

void show_how_to_join(const wire::Address& address, const std::string& token) {
  const std::string command = "millrace worker --join " + address.text();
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

// As a browser writes it.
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

void serve(ServeFlags flags) {
  if (!flags.memory.empty()) parse_bytes(flags.memory, "--memory");
  if (flags.api.api_key.empty()) flags.api.api_key = environment("MILLRACE_API_KEY").value_or("");
  // A mistake in the keys is reported before a model is downloaded. A pipe must be left for the server to
  // read.
  if (!fs::is_fifo(flags.api.api_keys)) api::Gate(flags.api).check_at_start();
  for (std::string& origin : flags.api.cors_origins) origin = checked_origin(origin);
  const std::optional<std::string> known_token = wire::find_token();
  if (flags.api.batches.empty()) flags.api.batches = state_directory() / "batches.sqlite";
  const ModelFlags first = first_model(flags);
  std::vector<OpenedModel> opened;
  for (const std::string& name : flags.models) {
    if (std::ranges::count(flags.models, name) > 1 ||
        (!opened.empty() && std::ranges::count(first.aliases, name) > 0))
      throw InputError("'{}' is named twice", printable(name));
    opened.push_back(open_model(opened.empty() ? first : first.for_other(name)));
  }
  const std::string token = known_token ? *known_token : wire::create_token();

  raise_descriptor_limit();
  wire::Loop loop;
  std::function<std::string()> describe;
  coordinator::Reception reception(loop, wire::stretch(token), flags.listen, std::ref(describe));
  ServedModels models(loop, reception, first);
  for (const OpenedModel& model : std::exchange(opened, {})) models.enlist(model);
  api::Server server(loop.context(), models, flags.api);
  describe = [&] { return dump_json(server.describe_cluster()); };
  const wire::LocalWorkers workers(loop, worker_arguments(flags, reception.local_address()), token);
  log::info("serving {} with a context of {}{} tokens at {}; cluster port {}", join(flags.models, ", "),
            first.cluster.context_tokens == 0 ? "up to " : "", models.list().front()->served.context_tokens(),
            server.url(), reception.public_address().text());
  show_how_to_join(reception.public_address(), token);

  wire::Timer farewell(loop);
  const auto stop = [&] {
    server.stop();
    farewell.after(0.1, [&] { loop.stop(); });  // Time for open streams to be told.
  };
  bool draining = false;
  const bool had_terminal = isatty(STDERR_FILENO) != 0;
  loop.on_signals({SIGINT, SIGTERM, SIGHUP}, [&](int signal) {
    const bool terminal_has_closed = had_terminal && isatty(STDERR_FILENO) == 0;
    if (signal == SIGHUP && !terminal_has_closed) return server.read_keys_again();
    if (std::exchange(draining, true)) return stop();
    log::info("stopping once the open replies have ended; a second signal stops at once");
    server.drain(stop);
  });
  wire::wake_promptly();
  loop.run();
}

void add_cluster_flags(CLI::App& app, ServeFlags& flags) {
  app.option_defaults()->group("Cluster");
  coordinator::Options& cluster = flags.first.cluster;
  app.add_option("--workers", flags.workers, "Local workers to start; several form one pipeline")
      ->check(CLI::Range(0, 256))
      ->capture_default_str();
  app.add_option("--wait-for", flags.wait_for, "Plan once this many workers have joined")
      ->check(CLI::Range(1, cluster::kMaxMachines));
  app.add_option("--threads", flags.threads, "For each local worker (default: the cores, shared out)")
      ->check(CLI::Range(1, 512));
  app.add_option("--memory", flags.memory, "For each local worker's weights and KV")->type_name("SIZE");
  app.add_option("--cluster-host", flags.listen.host, "Where workers join; 0.0.0.0 for other machines")
      ->capture_default_str();
  app.add_option("--cluster-port", flags.listen.port, "0 takes any free port")
      ->check(CLI::Range(0, 65535))
      ->capture_default_str();
  app.add_option("--objective", flags.objective,
                 "Plan for many streams, for one, or for one among the plans that are near the best for many")
      ->transform(CLI::IsMember({"balanced", "throughput", "latency"}, CLI::ignore_case))
      ->capture_default_str();
  add_group_flag(app, cluster.group_size);
  app.add_option("--plan", cluster.forced_plan, "Force this layout, by worker name")->type_name("LAYOUT");
  app.add_option("--activations", flags.activations,
                 "Bits for each value sent between stages; auto rounds on slow links")
      ->check(CLI::IsMember({"auto", "32", "16", "8"}))
      ->capture_default_str();
  app.add_flag("!--no-prefix-cache", cluster.scheduling.prefix_cache, "Keep no KV once a request has ended");
  app.add_option("--batch-stretch", cluster.scheduling.max_batch_stretch,
                 "The most times that batch work may lengthen a stream's token gaps")
      ->check(CLI::Range(1.0, 100.0))
      ->capture_default_str();
}

void add_draft_flags(CLI::App& app, ServeFlags& flags) {
  app.option_defaults()->group("Drafts");
  CLI::Option* draft = app.add_option("--draft", flags.first.draft,
                                      "A small model with the same tokenizer, which guesses ahead")
                           ->type_name("MODEL");
  app.add_option("--draft-quantize", flags.first.draft_quantize, "As --quantize, for that model")
      ->needs(draft);
  app.add_option("--draft-device", flags.first.drafting.device, "Where it runs, on this machine")
      ->needs(draft)
      ->capture_default_str();
  app.add_option("--draft-threads", flags.first.drafting.threads, "For it (default: half the cores, up to 4)")
      ->needs(draft)
      ->check(CLI::Range(1, 512));
  app.add_flag("--no-speculation", flags.no_speculation,
               "Send no drafts: from repeats, an MTP layer or --draft");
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
  app.add_option("--alias", flags.first.aliases, "Another name for the first model; may be repeated")
      ->type_name("NAME")
      ->allow_extra_args(false);
  app.add_option("--cors-origin", flags.api.cors_origins,
                 "Let this site's pages call the API; may be repeated")
      ->type_name("ORIGIN")
      ->allow_extra_args(false);
  app.add_flag("--allow-unauthenticated", flags.api.allow_unauthenticated,
               "Serve beyond loopback without a key");
  app.add_option("--tls-cert", flags.api.tls_certificate, "Serve HTTPS with this PEM certificate chain")
      ->type_name("FILE");
  app.add_option("--tls-key", flags.api.tls_key, "The certificate's private key")->type_name("FILE");
  app.add_option("--max-requests", flags.first.cluster.max_requests, "Running and waiting; past it, 429")
      ->check(CLI::Range(1, 1'000'000))
      ->capture_default_str();
  app.add_flag("!--no-keep-alive", flags.api.keep_alive, "Send no empty events in a silent stream");
}

const Command kServe(10, [](CLI::App& millrace) {
  const auto flags = std::make_shared<ServeFlags>();
  CLI::App& app = *millrace.add_subcommand("serve", "Serve models across this machine and any that join");
  app.add_option("MODEL", flags->models, "Each a Hugging Face name, a folder of safetensors or a GGUF file")
      ->required();
  app.add_option("--quantize", flags->first.quantize,
                 "f32, f16, q8_0 or q4_0 (default: a GGUF as it is, else f16)");
  app.add_option("--context", flags->first.cluster.context_tokens,
                 "Tokens in a request (default: the model's, as far as memory allows)")
      ->check(CLI::Range(2, kMaxContextTokens));
  app.add_option("--kv-type", flags->first.cluster.kv_type, "How KV is stored")
      ->transform(CLI::IsMember({"auto", "f32", "f16", "q8_0"}, CLI::ignore_case))
      ->capture_default_str();
  app.add_option("--chat-template", flags->first.chat_template,
                 "A built-in chat format or a Jinja file (default: the model's)");
  add_passage_flags(app, flags->first.passages);
  add_cluster_flags(app, *flags);
  add_draft_flags(app, *flags);
  add_api_flags(app, *flags);
  app.footer(
      "Examples:\n"
      "  millrace serve HuggingFaceTB/SmolLM2-135M-Instruct --quantize q8_0\n"
      "  millrace serve model.gguf --cluster-host 0.0.0.0 --wait-for 3");
  app.callback([flags, &app] {
    if (const CLI::Option& plan = *app.get_option("--plan"); !plan.empty())
      recall_settings(app, plan.as<std::string>(), {"context", "kv-type"});
    serve(*flags);
  });
});

}  // namespace
}  // namespace millrace::cli
