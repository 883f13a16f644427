#include "api/routes.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>
#include <cmath>
#include <ctime>
#include <format>
#include <utility>

#include "api/dashboard.h"
#include "api/gate.h"
#include "api/protocols/protocols.h"
#include "base/budget.h"
#include "base/system.h"
#include "base/text.h"

namespace millrace::api {
namespace {

constexpr std::string_view kJson = "application/json";
constexpr std::string_view kModelPrefix = "/v1/models/";
constexpr std::array<std::string_view, 6> kGets = {"/",        "/health",       "/v1/models",
                                                   "/cluster", "/cluster.toml", "/metrics"};

struct Post {
  std::string_view path;
  Request (*read)(const Field& body, const Setting& setting);
  std::string (*error)(const Refusal& refusal, bool in_stream) = completion_error;
};

constexpr std::array<Post, 7> kPosts = {{{"/v1/chat/completions", read_chat_completion},
                                         {"/v1/completions", read_completion},
                                         {"/v1/responses", read_response, response_error},
                                         {"/v1/messages", read_message, message_error},
                                         {"/v1/messages/count_tokens", count_message_tokens, message_error},
                                         {"/tokenize", tokenize},
                                         {"/detokenize", detokenize}}};

// The budgets for reading a request, and then for compiling its grammar.
constexpr double kReadingSeconds = 2;
constexpr double kReadBytesPerSecond = 400'000;  // For which it gets more time.
constexpr std::uint64_t kReadingBytes = 512'000'000;
constexpr double kCompilingSeconds = 5;
constexpr std::uint64_t kCompilingBytes = 256'000'000;
constexpr std::size_t kQuickBodyBytes = 256'000;

const Post* post_at(std::string_view path) {
  const auto* found = std::ranges::find(kPosts, path, &Post::path);
  return found == kPosts.end() ? nullptr : found;
}

[[noreturn]] void refuse_route() {
  std::vector<std::string> posts(kPosts.size());
  std::ranges::transform(kPosts, posts.begin(), &Post::path);
  throw Refusal(404, "unknown_route",
                std::format("There is no such route. The routes are POST {}, and GET {}. OpenAI's clients "
                            "need a base URL that ends "
                            "in /v1, and Anthropic's one that does not.",
                            join(posts, ", "), join({kGets.begin(), kGets.end()}, ", ")));
}

}  // namespace

// A request on its way through the side threads. One thread has it at a time.
struct Routes::Pending {
  const Post& route;
  Setting setting;
  std::string body;
  std::shared_ptr<void> reservation;
  std::weak_ptr<Exchange> exchange;
  std::weak_ptr<void> client;  // Expires when the client leaves.
  double arrived_s = monotonic_seconds();
  std::shared_ptr<Request> request;
  std::optional<Refusal> refusal;

  // Reads it, or if that is done, compiles its grammar.
  void advance() {
    const auto unwanted = [this] { return client.expired(); };
    if (request) {
      const Budget budget({kCompilingSeconds, kCompilingBytes, unwanted});
      return compile_grammar(*request, setting.text);
    }
    const Budget budget({kReadingSeconds + std::floor(static_cast<double>(body.size()) / kReadBytesPerSecond),
                         kReadingBytes, unwanted});
    const Json json = parse_request_json(std::exchange(body, {}), "The request body");
    request = std::make_shared<Request>(route.read(Field(&json, ""), setting));
  }

  [[nodiscard]] bool needs_grammar() const {
    return !refusal && !request->grammar &&
           request->format.enforcement != text::ReplyFormat::Enforcement::kNone;
  }
};

Routes::Routes(coordinator::Service& service, const text::TextModel& text, const Options& options,
               Transport& transport)
    : backend_{service, text, options, metrics_, transport}, started_(std::time(nullptr)) {}

void Routes::admit(const HttpHead& head) {
  if (is_allowed_preflight(head, backend_.options)) return;
  if (head.path != "/health") check_access(head, backend_.options);
  const bool posts = post_at(head.path) != nullptr;
  if (!posts && std::ranges::find(kGets, head.path) == kGets.end() && !head.path.starts_with(kModelPrefix))
    refuse_route();
  if (posts ? head.method != "POST" : head.method != "GET" && head.method != "HEAD")
    throw Refusal(405, "method_not_allowed", std::format("This route takes {}.", posts ? "POST" : "GET"));
}

std::string Routes::describe(const HttpHead& head, const Refusal& refusal, bool in_stream) const {
  const Post* route = post_at(head.path);
  return (route != nullptr ? route->error : completion_error)(refusal, in_stream);
}

void Routes::handle(const HttpHead& head, std::string body, std::shared_ptr<void> reservation,
                    const std::shared_ptr<Exchange>& exchange) {
  if (head.method == "OPTIONS") return exchange->respond(200, "text/plain", "");
  if (head.method != "POST") return get(head.path, *exchange);
  const auto client = std::make_shared<char>();
  exchange->on_gone([client] {});
  const Lane lane = body.size() > kQuickBodyBytes ? Lane::kSlow : Lane::kQuick;
  Setting setting{backend_.text, backend_.options, backend_.service.context_tokens(),
                  check_access(head, backend_.options)};
  prepare(lane, std::make_shared<Pending>(*post_at(head.path), std::move(setting), std::move(body),
                                          std::move(reservation), exchange, client));
}

void Routes::prepare(Lane lane, const std::shared_ptr<Pending>& pending) {
  backend_.transport.offload(lane, [this, pending] {
    if (pending->client.expired()) return;
    try {
      pending->advance();
    } catch (const Refusal& refusal) {
      pending->refusal = refusal;
    } catch (const std::exception& error) {
      pending->refusal =
          Refusal(400, "invalid_request", std::format("The request is refused: {}.", error.what()));
    }
    if (pending->needs_grammar()) return prepare(Lane::kSlow, pending);
    pending->reservation.reset();
    backend_.transport.defer([this, pending] { begin(*pending); });
  });
}

void Routes::begin(Pending& pending) {
  const std::shared_ptr<Exchange> exchange = pending.exchange.lock();
  if (pending.client.expired()) return;
  if (pending.refusal) return exchange->refuse(*pending.refusal);
  if (!pending.request->make_writer) return exchange->respond(200, kJson, pending.request->answer);
  start_reply(backend_, std::move(pending.request), exchange, pending.arrived_s);
}

Json Routes::describe_model(const std::string& name) const {
  return {{"id", name},
          {"object", "model"},
          {"created", started_},
          {"owned_by", "millrace"},
          {"max_model_len", backend_.service.context_tokens()}};
}

void Routes::get(std::string_view path, Exchange& exchange) const {
  const coordinator::Service& service = backend_.service;
  if (path == "/health") {
    const coordinator::Health health = service.health();
    if (health.ready) return exchange.respond(200, kJson, R"({"status":"ok"})");
    exchange.respond(503, kJson, dump_json({{"status", "unavailable"}, {"detail", health.detail}}));
  } else if (path == "/v1/models") {
    Json models = Json::array({describe_model(backend_.options.model)});
    for (const std::string& alias : backend_.options.aliases) models.push_back(describe_model(alias));
    exchange.respond(200, kJson, dump_json({{"object", "list"}, {"data", models}}));
  } else if (path.starts_with(kModelPrefix)) {
    const std::string name = percent_decoded(path.substr(kModelPrefix.size()));
    if (name == backend_.options.model || std::ranges::count(backend_.options.aliases, name) > 0)
      return exchange.respond(200, kJson, dump_json(describe_model(name)));
    exchange.refuse(
        Refusal(404, "model_not_found", std::format("Only '{}' is served here.", backend_.options.model)));
  } else if (path == "/cluster") {
    Json cluster = service.describe();
    cluster["latency"] = metrics_.latency();
    exchange.respond(200, kJson, dump_json(cluster));
  } else if (path == "/cluster.toml") {
    exchange.respond(200, "application/toml", service.export_cluster());
  } else if (path == "/metrics") {
    exchange.respond(200, "text/plain; version=0.0.4; charset=utf-8",
                     metrics_.prometheus(service.describe(), backend_.options.model, service.health().ready));
  } else {
    exchange.respond(200, "text/html; charset=utf-8", dashboard().html, dashboard().headers);
  }
}

}  // namespace millrace::api
