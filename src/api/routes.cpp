#include "api/routes.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>
#include <ctime>
#include <format>

#include "api/batches/routes.h"
#include "api/dashboard.h"
#include "api/gate.h"
#include "api/inference.h"
#include "api/overview.h"
#include "base/error.h"
#include "base/system.h"
#include "base/text.h"

namespace millrace::api {
namespace {

constexpr std::string_view kModelPrefix = "/v1/models/";
constexpr std::array<std::string_view, 6> kGets = {"/",        "/health",       "/v1/models",
                                                   "/cluster", "/cluster.toml", "/metrics"};
constexpr std::array<std::string_view, 2> kChanges = {"/models/add", "/models/remove"};

[[noreturn]] void refuse_route() {
  throw Refusal(
      404, "unknown_route",
      std::format(
          "There is no such route. The routes are POST {}; GET {}; {} and {}. OpenAI's clients need a "
          "base URL that ends in /v1, and Anthropic's one that does not.",
          join(inference_paths(), ", "), join({kGets.begin(), kGets.end()}, ", "), kFilesPath, kBatchesPath));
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
      backend_{options, usage_, transport},
      batches_(options.batches, transport,
               {.is_ready =
                    [this](const std::string& name) {
                      return std::ranges::any_of(models_.list(), [&](const auto& model) {
                        return model->is_called(name) && model->served.health().ready;
                      });
                    },
                .run =
                    [this](const BatchStore::Open& batch, std::string body, const auto& exchange) {
                      infer(backend_, models_.list(), *find_inference_route(batch.endpoint), std::move(body),
                            nullptr, {.user = batch.user, .is_batch = true}, exchange);
                    }}),
      started_(std::time(nullptr)),
      started_s_(monotonic_seconds()) {}

void Routes::tick() {
  for (const std::shared_ptr<Model>& model : models_.list())
    model->is_expected |= model->served.health().ready;
  batches_.tick();
}

void Routes::close() {
  closed_ = true;
  batches_.stop();
}

std::size_t Routes::admit(const HttpHead& head) {
  const Options& options = backend_.options;
  if (is_allowed_preflight(head, options)) return options.limits.body_bytes;
  const std::string user = head.path == "/health" ? "" : check_access(head, options);
  if (closed_ && (head.method == "POST" || head.path == "/health"))
    throw Refusal(503, "shutting_down", "The server is shutting down.");
  if (is_batch_route(head.path))
    return head.path == kFilesPath ? options.limits.file_bytes : options.limits.body_bytes;
  const bool changes = std::ranges::count(kChanges, head.path) > 0;
  if (changes) check_admin(user, options);
  const bool posts = changes || find_inference_route(head.path) != nullptr;
  if (!posts && std::ranges::count(kGets, head.path) == 0 && !head.path.starts_with(kModelPrefix))
    refuse_route();
  if (posts ? head.method != "POST" : head.method != "GET" && head.method != "HEAD")
    throw Refusal(405, "method_not_allowed", std::format("This route takes {}.", posts ? "POST" : "GET"));
  return options.limits.body_bytes;
}

std::string Routes::describe(const HttpHead& head, const Refusal& refusal, bool in_stream) const {
  return describe_refusal(find_inference_route(head.path), refusal, in_stream);
}

void Routes::handle(const HttpHead& head, std::string body, std::shared_ptr<void> reservation,
                    const std::shared_ptr<Exchange>& exchange) {
  if (head.method == "OPTIONS") return exchange->respond(200, "text/plain", "");
  if (is_batch_route(head.path)) {
    return answer_batch_route(
        {head, std::move(body), std::move(reservation), check_access(head, backend_.options),
         std::bind_front(batch_model, models_.list())},
        batches_, exchange);
  }
  if (head.method != "POST") return get(head, *exchange);
  const InferenceRoute* route = find_inference_route(head.path);
  if (route == nullptr) return change_models(head.path, body, exchange);
  infer(backend_, models_.list(), *route, std::move(body), std::move(reservation),
        {check_access(head, backend_.options)}, exchange);
}

void Routes::change_models(std::string_view path, const std::string& body,
                           const std::shared_ptr<Exchange>& exchange) {
  Json json;
  try {
    json = parse_request_json(body, "The request body");
  } catch (const InputError& error) {
    throw Refusal(400, "invalid_request", std::format("The request is refused: {}.", error.what()));
  }
  const Field root(&json, "");
  const std::string name = root["model"].text();
  if (name.empty()) root["model"].refuse("is empty");
  const auto done = [exchange, name](const std::string& failure) {
    failure.empty() ? exchange->respond(200, kJson, dump_json({{"model", name}}))
                    : exchange->refuse(Refusal(400, "invalid_model", failure, "model"));
  };
  if (path == kChanges[0]) return models_.add(name, root["quantize"].text_or(""), done);
  const Model& model = *find_model(models_.list(), name);
  if (models_.list().size() == 1) return done("The last model cannot be removed. Add another first.");
  models_.remove(model);
  done({});
}

Json Routes::describe_model(const Model& model, const std::string& name) const {
  return {{"id", name},
          {"object", "model"},
          {"created", started_},
          {"owned_by", "millrace"},
          {"max_model_len", model.served.context_tokens()}};
}

Json Routes::describe_cluster(const Model* shown) const {
  Json cluster = {{"version", version()},
                  {"uptime_s", monotonic_seconds() - started_s_},
                  {"join_command", models_.join_command()}};
  cluster.update(describe_pool(models_.list(), shown));
  cluster["keys"] = describe_keys(usage_);
  cluster["batches"] = Json::parse(batches_.overview());
  return cluster;
}

void Routes::get(const HttpHead& head, Exchange& exchange) const {
  const std::string& path = head.path;
  const ModelList& models = models_.list();
  const std::string chosen = head.parameter("model");
  if (path == "/health") {
    const coordinator::Health health = health_of(models);
    if (health.ready) return exchange.respond(200, kJson, R"({"status":"ok"})");
    exchange.respond(503, kJson, dump_json({{"status", "unavailable"}, {"detail", health.detail}}));
  } else if (path == "/v1/models") {
    Json data = Json::array();
    for (const std::shared_ptr<Model>& model : models) {
      data.push_back(describe_model(*model, model->name));
      for (const std::string& alias : model->aliases) data.push_back(describe_model(*model, alias));
    }
    exchange.respond(200, kJson, dump_json({{"object", "list"}, {"data", data}}));
  } else if (path.starts_with(kModelPrefix)) {
    const std::string name = percent_decoded(path.substr(kModelPrefix.size()));
    if (name.empty()) refuse_route();
    exchange.respond(200, kJson, dump_json(describe_model(*find_model(models, name), name)));
  } else if (path == "/cluster") {
    exchange.respond(
        200, kJson, dump_json(describe_cluster(chosen.empty() ? nullptr : find_model(models, chosen).get())));
  } else if (path == "/cluster.toml") {
    exchange.respond(200, "application/toml",
                     find_model(models, chosen, ModelKind::kLanguage)->language->export_cluster());
  } else if (path == "/metrics") {
    exchange.respond(200, "text/plain; version=0.0.4; charset=utf-8", metrics_page(models, usage_));
  } else {
    exchange.respond(200, "text/html; charset=utf-8", dashboard().html, dashboard().headers);
  }
}

}  // namespace millrace::api
