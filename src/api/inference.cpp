#include "api/inference.h"

#include <nlohmann/json.hpp>

#include <array>
#include <cmath>
#include <format>

#include "api/embeddings.h"
#include "api/protocols/protocols.h"
#include "base/budget.h"
#include "base/log.h"
#include "base/system.h"

namespace millrace::api {

struct InferenceRoute {
  std::string_view path;
  Request (*read)(const Field& body, const Setting& setting) = nullptr;  // For a language model.
  std::string (*error)(const Refusal& refusal, bool in_stream) = completion_error;
  bool takes_conversation = false;
  ModelKind kind = ModelKind::kLanguage;
};

namespace {

constexpr std::array<InferenceRoute, 9> kInferenceRoutes = {
    {{"/v1/chat/completions", read_chat_completion, completion_error, true},
     {"/v1/completions", read_completion},
     {"/v1/responses", read_response, response_error, true},
     {"/v1/messages", read_message, message_error, true},
     {"/v1/messages/count_tokens", count_message_tokens, message_error, true},
     {.path = "/v1/embeddings", .kind = ModelKind::kEmbedding},
     {.path = "/v1/rerank", .kind = ModelKind::kReranking},
     {"/tokenize", tokenize},
     {"/detokenize", detokenize}}};

// The budgets for reading a request, and then for compiling its grammar.
constexpr double kReadingSeconds = 2;
constexpr double kReadBytesPerSecond = 400'000;  // For which it gets more time.
constexpr std::uint64_t kReadingBytes = 512'000'000;
constexpr double kCompilingSeconds = 5;
constexpr std::uint64_t kCompilingBytes = 256'000'000;
constexpr std::size_t kQuickBodyBytes = 256'000;

// A request on its way through the side threads. One thread has it at a time.
struct Pending {
  Backend backend;
  const InferenceRoute& route;
  ModelList models;
  std::string body;
  std::shared_ptr<void> reservation;
  coordinator::Turn turn;
  std::weak_ptr<Exchange> exchange;
  std::weak_ptr<void> client;  // Expires when the client leaves.
  std::map<const Model*, int> contexts;
  double arrived_s = monotonic_seconds();
  std::shared_ptr<Model> model;
  std::shared_ptr<Request> request;
  EmbeddingRequest embedding;
  std::optional<Refusal> refusal;

  // Reads it, or if that is done, compiles its grammar.
  void advance() {
    const auto unwanted = [this] { return client.expired(); };
    if (request) {
      const Budget budget({kCompilingSeconds, kCompilingBytes, unwanted});
      return compile_grammar(*request, *model->text);
    }
    // Whatever is past the usual limit on a body can only be attachments, which cost little.
    const auto text_bytes = static_cast<double>(std::min(body.size(), backend.options.limits.body_bytes));
    const Budget budget(
        {kReadingSeconds + std::floor(text_bytes / kReadBytesPerSecond), kReadingBytes, unwanted});
    const Json json = parse_body(std::exchange(body, {}));
    const Field root(&json, "");
    std::string name = root["model"].text_or("");
    model = find_model(std::exchange(models, {}), name, route.kind);
    if (name.empty()) name = model->name;
    const int context = contexts.at(model.get());
    if (route.read != nullptr) {
      request = std::make_shared<Request>(
          route.read(root, {*model->text, backend.options, context, turn.user, name}));
    } else {
      embedding =
          (route.kind == ModelKind::kEmbedding ? read_embeddings : read_rerank)(root, *model, name, context);
    }
    turn.priority = request ? request->priority : embedding.priority;
  }

  [[nodiscard]] bool needs_grammar() const {
    return !refusal && request && !request->grammar &&
           request->format.enforcement != text::ReplyFormat::Enforcement::kNone;
  }

  void begin() {
    if (client.expired()) return;
    const Call call{model, turn, exchange.lock(), arrived_s};
    if (refusal) {
      // The refusal's message may quote the request, so the log gets only its code.
      log::info("request to {} key={} outcome={}", route.path, turn.user.empty() ? "-" : turn.user,
                refusal->code);
      return call.exchange->refuse(*refusal);
    }
    if (!request) return start_embedding(backend, call, std::move(embedding));
    if (!request->make_writer) return call.exchange->respond(200, kJson, request->answer);
    start_reply(backend, call, std::move(request));
  }
};

void prepare(Lane lane, const std::shared_ptr<Pending>& pending) {
  pending->backend.transport.offload(lane, [pending] {
    if (pending->client.expired()) return;
    try {
      pending->advance();
    } catch (const Refusal& refusal) {
      pending->refusal = refusal;
    } catch (const std::exception& error) {
      pending->refusal =
          Refusal(400, "invalid_request", std::format("The request is refused: {}.", error.what()));
    }
    if (pending->needs_grammar())
      return prepare(pending->turn.is_batch ? Lane::kBatch : Lane::kSlow, pending);
    pending->reservation.reset();
    pending->backend.transport.defer([pending] { pending->begin(); });
  });
}

}  // namespace

const InferenceRoute* find_inference_route(std::string_view path) {
  const auto* found = std::ranges::find(kInferenceRoutes, path, &InferenceRoute::path);
  return found == kInferenceRoutes.end() ? nullptr : found;
}

std::vector<std::string> inference_paths() {
  std::vector<std::string> paths(kInferenceRoutes.size());
  std::ranges::transform(kInferenceRoutes, paths.begin(), &InferenceRoute::path);
  return paths;
}

std::size_t body_limit(const InferenceRoute* route, const Limits& limits) {
  return route != nullptr && route->takes_conversation ? limits.chat_bytes : limits.body_bytes;
}

std::optional<ModelKind> kind_for_batch(const InferenceRoute& route) {
  return route.path.starts_with("/v1/") && !route.path.starts_with("/v1/messages") ? std::optional(route.kind)
                                                                                   : std::nullopt;
}

std::string describe_refusal(const InferenceRoute* route, const Refusal& refusal, bool in_stream) {
  return (route != nullptr ? route->error : completion_error)(refusal, in_stream);
}

void infer(const Backend& backend, const ModelList& models, const InferenceRoute& route, std::string body,
           std::shared_ptr<void> reservation, coordinator::Turn turn,
           const std::shared_ptr<Exchange>& exchange) {
  const auto client = std::make_shared<char>();
  exchange->on_gone([client] {});
  const Lane lane = turn.is_batch ? Lane::kBatch : body.size() > kQuickBodyBytes ? Lane::kSlow : Lane::kQuick;
  const auto pending = std::make_shared<Pending>(backend, route, models, std::move(body),
                                                 std::move(reservation), std::move(turn), exchange, client);
  for (const std::shared_ptr<Model>& model : models)
    pending->contexts[model.get()] = model->served.context_tokens();
  prepare(lane, pending);
}

}  // namespace millrace::api
