#include "api/routes.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>
#include <ctime>
#include <format>
#include <utility>

#include "api/dashboard.h"
#include "api/gate.h"
#include "base/system.h"

namespace millrace::api {
namespace {

constexpr std::string_view kJson = "application/json";
constexpr std::string_view kModelPrefix = "/v1/models/";
constexpr std::array<std::string_view, 2> kPosts = {"/v1/completions", "/v1/chat/completions"};
constexpr std::array<std::string_view, 6> kGets = {"/",        "/health",       "/v1/models",
                                                   "/cluster", "/cluster.toml", "/metrics"};

std::string percent_decoded(std::string_view text) {
  std::string decoded;
  for (std::size_t i = 0; i < text.size(); ++i) {
    unsigned char byte = text[i];
    if (byte == '%' && i + 2 < text.size() &&
        std::from_chars(&text[i + 1], &text[i + 1] + 2, byte, 16).ec == std::errc())
      i += 2;
    decoded += static_cast<char>(byte);
  }
  return decoded;
}

}  // namespace

// A request on its way through the side threads. One thread has it at a time.
struct Routes::Pending {
  Endpoint endpoint;
  std::string body;
  std::shared_ptr<void> reservation;
  std::weak_ptr<Exchange> exchange;
  std::weak_ptr<void> client;  // Expires when the client leaves.
  int context_tokens;
  double arrived_s = monotonic_seconds();
  std::shared_ptr<Request> request;
  std::optional<Refusal> refusal;
};

Routes::Routes(coordinator::Service& service, const text::TextModel& text, const Options& options,
               Transport& transport)
    : backend_{service, text, options, metrics_},
      transport_(transport),
      model_json_(dump_json({{"id", options.model},
                             {"object", "model"},
                             {"created", std::time(nullptr)},
                             {"owned_by", "millrace"},
                             {"max_model_len", service.context_tokens()}})) {}

void Routes::admit(const HttpHead& head) {
  if (head.path != "/health") check_access(head, backend_.options);
  const bool posts = std::ranges::find(kPosts, head.path) != kPosts.end();
  if (!posts && std::ranges::find(kGets, head.path) == kGets.end() && !head.path.starts_with(kModelPrefix)) {
    throw Refusal(404, "unknown_route",
                  "There is no such route. OpenAI clients need a base URL that ends in /v1, under which are "
                  "completions, chat/completions and models.");
  }
  if (posts ? head.method != "POST" : head.method != "GET" && head.method != "HEAD")
    throw Refusal(405, "method_not_allowed", std::format("This route takes {}.", posts ? "POST" : "GET"));
}

void Routes::handle(const HttpHead& head, std::string body, std::shared_ptr<void> reservation,
                    const std::shared_ptr<Exchange>& exchange) {
  if (head.method != "POST") return get(head.path, *exchange);
  const Endpoint endpoint = head.path == kPosts[0] ? Endpoint::kCompletions : Endpoint::kChat;
  const auto client = std::make_shared<char>();
  exchange->on_gone([client] {});
  prepare(Lane::kQuick,
          std::make_shared<Pending>(Pending{endpoint, std::move(body), std::move(reservation), exchange,
                                            client, backend_.service.context_tokens()}));
}

// The quick lane parses and tokenizes; the slow one compiles a grammar.
void Routes::prepare(Lane lane, const std::shared_ptr<Pending>& pending) {
  transport_.offload(lane, [this, lane, pending] {
    if (pending->client.expired()) return;
    try {
      if (lane == Lane::kQuick) {
        pending->request = std::make_shared<Request>(
            parse_request(pending->endpoint, std::exchange(pending->body, {}), backend_.text,
                          backend_.options, pending->context_tokens));
        if (pending->request->shape) return prepare(Lane::kSlow, pending);
      } else {
        compile_grammar(*pending->request, backend_.text);
      }
    } catch (const Refusal& refusal) {
      pending->refusal = refusal;
    } catch (const std::exception& error) {
      pending->refusal =
          Refusal(400, "invalid_request", std::format("The request could not be read: {}", error.what()));
    }
    pending->reservation.reset();
    transport_.defer([this, pending] { begin(*pending); });
  });
}

void Routes::begin(Pending& pending) {
  const std::shared_ptr<Exchange> exchange = pending.exchange.lock();
  if (pending.client.expired()) return;
  if (pending.refusal) return exchange->refuse(*pending.refusal);
  start_reply(backend_, std::move(pending.request), exchange, pending.arrived_s);
}

void Routes::get(std::string_view path, Exchange& exchange) const {
  const coordinator::Service& service = backend_.service;
  if (path == "/health") {
    const coordinator::Health health = service.health();
    if (health.ready) return exchange.respond(200, kJson, R"({"status":"ok"})");
    exchange.respond(503, kJson, dump_json({{"status", "unavailable"}, {"detail", health.detail}}));
  } else if (path == "/v1/models") {
    exchange.respond(200, kJson, std::format(R"({{"object":"list","data":[{}]}})", model_json_));
  } else if (path.starts_with(kModelPrefix)) {
    if (percent_decoded(path.substr(kModelPrefix.size())) == backend_.options.model)
      return exchange.respond(200, kJson, model_json_);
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
