#include "api/routes.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>
#include <chrono>
#include <ctime>
#include <format>

#include "api/batches/routes.h"
#include "api/dashboard.h"
#include "api/gate.h"
#include "api/inference.h"
#include "api/overview.h"
#include "base/error.h"
#include "base/log.h"
#include "base/system.h"
#include "base/text.h"

namespace millrace::api {
namespace {

constexpr std::string_view kModelPrefix = "/v1/models/";
constexpr std::string_view kRequestPrefix = "/requests/";
constexpr std::array<std::string_view, 7> kGets = {
    "/", "/health", "/v1/models", "/cluster", "/cluster.toml", "/metrics", "/requests"};
constexpr std::array<std::string_view, 4> kAdminPosts = {"/models/add", "/models/remove", "/workers/drain",
                                                         "/conversations/clear"};

[[noreturn]] void refuse_route() {
  throw Refusal(
      404, "unknown_route",
      std::format(
          "There is no such route. The routes are POST {}; GET {}; {} and {}. OpenAI's clients need a "
          "base URL that ends in /v1, and Anthropic's one that does not.",
          join(inference_paths(), ", "), join({kGets.begin(), kGets.end()}, ", "), kFilesPath, kBatchesPath));
}

// Empty if there is no such route.
std::string_view method_for(const std::string& path) {
  if (std::ranges::count(kAdminPosts, path) > 0 || find_inference_route(path) != nullptr) return "POST";
  if (std::ranges::count(kGets, path) > 0 || path.starts_with(kModelPrefix)) return "GET";
  return path.starts_with(kRequestPrefix) ? "DELETE" : "";
}

// The body names the model as "model", and may spell the flags' names with underscores.
Json model_settings_in(const Json& body) {
  Json settings;
  for (const auto& [key, value] : body.items()) {
    std::string name = key == "model" ? "source" : key;
    std::ranges::replace(name, '_', '-');
    const bool is_blank = value.is_null() || (value.is_string() && value.get<std::string>().empty());
    if (!is_blank) settings[name] = value;
  }
  return settings;
}

fs::file_time_type time_written(const fs::path& path) {
  std::error_code absent;
  return fs::last_write_time(path, absent);
}

std::string batch_model(const ModelList& models, const std::string& endpoint, const std::string& name) {
  const InferenceRoute* route = find_inference_route(endpoint);
  const std::optional<ModelKind> kind = route != nullptr ? kind_for_batch(*route) : std::nullopt;
  if (!kind)
    Field(nullptr, "endpoint")
        .refuse("must be /v1/chat/completions, /v1/completions, /v1/responses, /v1/embeddings or /v1/rerank");
  return find_model(models, name, kind)->name;
}

}  // namespace

Routes::Routes(Models& models, const Options& options, Transport& transport)
    : models_(models),
      usage_(options),
      next_turns_(transport),
      backend_{options, open_requests_, transport, next_turns_},
      key_options_(options),
      keys_written_(time_written(options.api_keys)),
      gate_(std::make_shared<Gate>(options)),
      batches_(options, transport, models, gate_,
               [this](const BatchStore::Open& batch, std::string body, const auto& exchange) {
                 infer(backend_, models_.list(), *find_inference_route(batch.endpoint), std::move(body),
                       nullptr, {batch.user, 0, true}, exchange);
               }),
      started_(std::time(nullptr)),
      started_s_(monotonic_seconds()) {
  gate_->check_at_start();
}

void Routes::read_keys_again(Options options) {
  const fs::path& file = options.api_keys;
  keys_written_ = time_written(file);
  // A pipe, such as a shell's <(...), can be read only once.
  if (std::error_code absent; fs::is_fifo(file, absent)) return;
  try {
    if (options.has_keys() != key_options_.has_keys())
      throw InputError("only a restart can give a server its first key, or take its last");
    gate_ = std::make_shared<Gate>(options);
    if (!file.empty()) log::info("read the keys in {} again", file.string());
    key_options_ = std::move(options);
  } catch (const InputError& error) {
    keys_written_ = time_written(key_options_.api_keys);
    log::error("{}; the keys that were read before are still valid", error.what());
  }
}

void Routes::tick() {
  if (time_written(key_options_.api_keys) != keys_written_) read_keys_again(key_options_);
  for (const std::shared_ptr<Model>& model : models_.list()) {
    model->is_expected |= model->served.health().is_ready();
    model->metrics.sample(monotonic_seconds(), open_requests_.count(*model));
  }
  open_requests_.tick();
  next_turns_.tick();
  usage_.save_soon();
  batches_.tick();
}

void Routes::close() {
  closed_ = true;
  batches_.stop();
}

std::size_t Routes::admit(const HttpHead& head) {
  const Options& options = backend_.options;
  if (is_allowed_preflight(head, options)) return options.limits.body_bytes;
  const Caller caller = head.path == "/health" ? Caller() : gate_->identify(head);
  if (closed_ && (head.method == "POST" || head.path == "/health"))
    throw Refusal(503, "shutting_down", "The server is shutting down.");
  if (is_batch_route(head.path))
    return head.path == kFilesPath ? options.limits.file_bytes : options.limits.body_bytes;
  if (std::ranges::count(kAdminPosts, head.path) > 0 && !caller.is_admin) {
    throw Refusal(
        403, "not_an_admin",
        "Only the server's --api-key or a key that its --admin names may change the models or the "
        "workers, or clear their conversations. On a server without keys, only the user who started it may.");
  }
  const std::string_view method = method_for(head.path);
  if (method.empty()) refuse_route();
  if (head.method != method && (head.method != "HEAD" || method != "GET"))
    throw Refusal(405, "method_not_allowed", std::format("This route takes {}.", method));
  return body_limit(find_inference_route(head.path), options.limits);
}

std::string Routes::describe(const HttpHead& head, const Refusal& refusal, bool in_stream) const {
  return describe_refusal(find_inference_route(head.path), refusal, in_stream);
}

void Routes::handle(const HttpHead& head, std::string body, std::shared_ptr<void> reservation,
                    const std::shared_ptr<Exchange>& exchange) {
  if (head.method == "OPTIONS") return exchange->respond(200, "text/plain", "");
  const Caller caller = head.path == "/health" ? Caller() : gate_->identify(head);
  if (is_batch_route(head.path)) {
    return answer_batch_route(
        {head, std::move(body), std::move(reservation), caller, backend_.options.limits.file_bytes,
         std::bind_front(batch_model, models_.list())},
        batches_, exchange);
  }
  if (head.method == "DELETE") {
    const std::string id = percent_decoded(head.path.substr(kRequestPrefix.size()));
    open_requests_.cancel(id, caller);
    return exchange->respond(200, kJson, dump_json({{"id", id}, {"cancelled", true}}));
  }
  if (head.method != "POST") return get(head, caller, *exchange);
  const InferenceRoute* route = find_inference_route(head.path);
  if (route == nullptr) return administer(head.path, body, exchange);
  infer(backend_, models_.list(), *route, std::move(body), std::move(reservation), {caller.name}, exchange);
}

void Routes::administer(std::string_view path, const std::string& body,
                        const std::shared_ptr<Exchange>& exchange) {
  const Json json = parse_body(body);
  const Field root(&json, "");
  if (path == "/conversations/clear") {
    models_.clear_conversations();
    return exchange->respond(200, kJson, R"({"cleared":true})");
  }
  if (path == "/workers/drain") {
    const std::string worker = root["worker"].text();
    if (!models_.drain(worker))
      throw Refusal(404, "worker_not_found",
                    std::format("No worker named '{}' is present.", printable(worker.substr(0, 200))),
                    "worker");
    return exchange->respond(200, kJson, dump_json({{"worker", worker}}));
  }
  const std::string name = root["model"].text();
  if (name.empty()) root["model"].refuse("is empty");
  const auto done = [exchange, name](const std::string& failure) {
    failure.empty() ? exchange->respond(200, kJson, dump_json({{"model", name}}))
                    : exchange->refuse(Refusal(400, "invalid_model", failure, "model"));
  };
  if (path == "/models/add") return models_.add(model_settings_in(json), done);
  const Model& model = *find_model(models_.list(), name);
  if (models_.list().size() == 1) return done("The last model cannot be removed. Add another first.");
  const std::string own_name = model.name;
  try {
    models_.remove(model);
  } catch (const Error& error) {
    return done(error.what());
  }
  batches_.model_removed(own_name);
  done({});
}

// With the members of both OpenAI and Anthropic.
Json Routes::describe_model(const Model& model, const std::string& name) const {
  const int context = model.served.context_tokens();
  return {{"id", name},
          {"object", "model"},
          {"created", started_},
          {"owned_by", "millrace"},
          {"max_model_len", context},
          {"type", "model"},
          {"display_name", name},
          {"created_at", std::format("{:%FT%TZ}", std::chrono::sys_seconds(std::chrono::seconds(started_)))},
          {"lifecycle", "active"},
          {"max_input_tokens", context},
          {"max_tokens", context}};
}

Json Routes::list_models() const {
  Json data = Json::array();
  for (const std::shared_ptr<Model>& model : models_.list()) {
    data.push_back(describe_model(*model, model->name));
    for (const std::string& alias : model->aliases) data.push_back(describe_model(*model, alias));
  }
  return {{"object", "list"},
          {"data", data},
          {"has_more", false},
          {"first_id", data.front()["id"]},
          {"last_id", data.back()["id"]}};
}

UsageByKey Routes::usage_for(const Caller& caller) const {
  if (caller.is_admin) return usage_.totals();
  const auto [first, last] = usage_.totals().equal_range(caller.name);
  return {first, last};
}

Json Routes::describe_cluster(const Caller& caller, const Model* shown) const {
  Json cluster = {{"version", version()},
                  {"uptime_s", monotonic_seconds() - started_s_},
                  {"join_command", models_.join_command()}};
  cluster.update(describe_pool(models_.list(), shown));
  cluster["keys"] = describe_keys(usage_for(caller));
  cluster["batches"] = Json::parse(batches_.overview());
  std::erase_if(cluster["batches"].get_ref<Json::array_t&>(),
                [&](const Json& batch) { return !caller.is_admin && batch["key"] != caller.name; });
  return cluster;
}

void Routes::get(const HttpHead& head, const Caller& caller, Exchange& exchange) const {
  const std::string& path = head.path;
  const ModelList& models = models_.list();
  const std::string chosen = head.parameter("model");
  if (path == "/health") {
    const std::optional<std::string> trouble = find_trouble(models);
    if (!trouble) return exchange.respond(200, kJson, R"({"status":"ok"})");
    exchange.respond(503, kJson, dump_json({{"status", "unavailable"}, {"detail", *trouble}}));
  } else if (path == "/requests") {
    exchange.respond(200, kJson, dump_json(open_requests_.describe(caller)));
  } else if (path == "/v1/models") {
    exchange.respond(200, kJson, dump_json(list_models()));
  } else if (path.starts_with(kModelPrefix)) {
    const std::string name = percent_decoded(path.substr(kModelPrefix.size()));
    if (name.empty()) refuse_route();
    exchange.respond(200, kJson, dump_json(describe_model(*find_model(models, name), name)));
  } else if (path == "/cluster") {
    exchange.respond(
        200, kJson,
        dump_json(describe_cluster(caller, chosen.empty() ? nullptr : find_model(models, chosen).get())));
  } else if (path == "/cluster.toml") {
    exchange.respond(200, "application/toml",
                     find_model(models, chosen, ModelKind::kLanguage)->language->export_cluster());
  } else if (path == "/metrics") {
    exchange.respond(200, "text/plain; version=0.0.4; charset=utf-8",
                     metrics_page(models, usage_for(caller)));
  } else {
    exchange.respond(200, "text/html; charset=utf-8", dashboard().html, dashboard().headers);
  }
}

}  // namespace millrace::api
