#include "api/embeddings.h"

#include <openssl/evp.h>
#include <nlohmann/json.hpp>

#include <cmath>
#include <format>
#include <numeric>

#include "base/budget.h"
#include "base/system.h"

namespace millrace::api {
namespace {

// OpenAI's own limits.
constexpr std::size_t kMostPassages = 2048;
constexpr std::int64_t kMostPassageTokens = 300'000;

// vLLM's way of asking that long passages be cut rather than refused; -1 is the model's own limit.
struct Length {
  Length(const Field& body, int context) : cuts(body["truncate_prompt_tokens"]) {
    const int asked = body["truncate_prompt_tokens"].integer(-1, -1, INT_MAX);
    most = asked > 0 ? std::min(asked, context) : context;
  }

  // What the texts may have, beside what the model puts round them.
  [[nodiscard]] std::size_t room(const Passage& empty, const Field& source) const {
    if (empty.tokens.size() >= most) refuse(source);
    return most - empty.tokens.size();
  }
  [[noreturn]] void refuse(const Field& source) const {
    source.refuse(std::format("is too long: this model's maximum context length is {} tokens. Send less, or "
                              "\"truncate_prompt_tokens\": -1 to have it cut",
                              most),
                  "context_length_exceeded");
  }

  bool cuts;
  std::size_t most;
};

void add_passage(EmbeddingRequest& request, Passage passage, const Field& source) {
  Budget::check();
  request.tokens += std::ssize(passage.tokens);
  if (request.tokens > kMostPassageTokens)
    source.refuse(std::format("takes the request past its limit of {} tokens", kMostPassageTokens));
  request.passages.push_back(std::move(passage));
}

Json written_vector(std::span<const float> values, bool as_base64) {
  const double length = std::sqrt(std::inner_product(values.begin(), values.end(), values.begin(), 0.0));
  std::vector<float> unit(values.begin(), values.end());
  for (float& value : unit) value = static_cast<float>(value / std::max(length, 1e-30));
  if (!as_base64) return unit;
  const int bytes = static_cast<int>(unit.size() * sizeof(float));
  std::string text(4 * (bytes / 3) + 5, '\0');
  text.resize(EVP_EncodeBlock(reinterpret_cast<unsigned char*>(text.data()),
                              reinterpret_cast<const unsigned char*>(unit.data()), bytes));
  return text;
}

Json usage_of(std::int64_t tokens) { return {{"prompt_tokens", tokens}, {"total_tokens", tokens}}; }

}  // namespace

EmbeddingRequest read_embeddings(const Field& body, const Model& model, const std::string& name,
                                 int context) {
  const text::PassageTokenizer& tokenizer = *model.passages;
  const Length length(body, context);
  const Field input = body["input"];
  if (input.json().empty()) input.refuse("is empty");
  const bool is_one = !input.json().is_array() || input.json()[0].is_number();
  EmbeddingRequest request{.priority = read_priority(body)};
  for (const Field& item : is_one ? std::vector{input} : input.items(kMostPassages)) {
    const bool is_text = !item.json().is_array();
    const std::size_t room = is_text ? length.room(tokenizer.frame({}), item) : length.most;
    std::vector<Token> tokens = is_text ? tokenizer.encode(item.text(), room) : std::vector<Token>();
    for (const Field& id : is_text ? std::vector<Field>() : item.items(kMostPassageTokens)) {
      if (!id) id.refuse("must be a token id");
      tokens.push_back(id.integer(0, 0, tokenizer.size() - 1));
    }
    if (tokens.size() > room && !length.cuts) length.refuse(item);
    tokens.resize(std::min(tokens.size(), room));
    Passage passage = is_text ? tokenizer.frame(tokens) : Passage{tokens};
    if (passage.tokens.empty()) item.refuse("is empty");
    add_passage(request, std::move(passage), item);
  }
  const std::string format = body["encoding_format"].text_or("float");
  if (format != "float" && format != "base64") body["encoding_format"].refuse("must be float or base64");
  const std::size_t dimensions = body["dimensions"].integer(model.width, 1, model.width);
  request.write = [name, format, dimensions, width = model.width,
                   tokens = request.tokens](const std::vector<float>& values) {
    Json data = Json::array();
    for (std::size_t at = 0; at < values.size(); at += width) {
      data.push_back(
          {{"object", "embedding"},
           {"index", data.size()},
           {"embedding", written_vector(std::span(values).subspan(at, dimensions), format == "base64")}});
    }
    return dump_json(
        {{"object", "list"}, {"data", std::move(data)}, {"model", name}, {"usage", usage_of(tokens)}});
  };
  return request;
}

EmbeddingRequest read_rerank(const Field& body, const Model& model, const std::string& name, int context) {
  const text::PassageTokenizer& tokenizer = *model.passages;
  const Length length(body, context);
  const std::size_t room = length.room(tokenizer.frame({}, {}), body["query"]);
  const std::vector<Token> whole_query = tokenizer.encode(body["query"].text(), room);
  if (body["documents"].json().empty()) body["documents"].refuse("is empty");
  EmbeddingRequest request{.priority = read_priority(body)};
  std::vector<std::string> texts;
  for (const Field& item : body["documents"].items(kMostPassages)) {
    texts.push_back((item.json().is_object() ? item["text"] : item).text());
    std::vector<Token> query = whole_query;
    std::vector<Token> document = tokenizer.encode(texts.back(), room);
    if (query.size() + document.size() > room && !length.cuts) length.refuse(item);
    while (query.size() + document.size() > room)
      (query.size() > document.size() ? query : document).pop_back();
    add_passage(request, tokenizer.frame(query, document), item);
  }
  const std::size_t top = body["top_n"].integer(0, 0, INT_MAX);
  request.write = [name, top, texts = std::move(texts), echoes = body["return_documents"].flag(true),
                   squashes = !model.gives_probabilities,
                   tokens = request.tokens](const std::vector<float>& scores) {
    std::vector<std::size_t> order(scores.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater{}, [&](std::size_t i) { return scores[i]; });
    if (top > 0) order.resize(std::min(top, order.size()));
    Json results = Json::array();
    for (const std::size_t i : order) {
      const double score = scores[i];
      results.push_back({{"index", i}, {"relevance_score", squashes ? 1 / (1 + std::exp(-score)) : score}});
      if (echoes) results.back()["document"] = {{"text", texts[i]}};
    }
    return dump_json({{"id", random_id("rerank-")},
                      {"model", name},
                      {"usage", usage_of(tokens)},
                      {"results", std::move(results)}});
  };
  return request;
}

void start_embedding(const Backend& backend, const Call& call, EmbeddingRequest request) {
  const auto on_end = [backend, call, write = std::move(request.write), tokens = request.tokens](
                          std::vector<float> values, const std::string& failure) {
    if (!failure.empty()) {
      call.model->metrics.abandoned("error");
      return call.exchange->refuse(Refusal(503, "cluster_unavailable", failure));
    }
    call.model->metrics.finished(
        "stop", call.turn.is_batch ? std::nullopt : std::optional(monotonic_seconds() - call.arrived_s),
        tokens, 0);
    backend.usage[call.turn.user].add(tokens, 0, call.turn.is_batch);
    Transport& transport = backend.transport;
    transport.offload(Lane::kQuick, [&transport, exchange = std::weak_ptr(call.exchange), write,
                                     values = std::move(values)] {
      transport.defer([exchange, body = write(values)] {
        if (const auto still = exchange.lock()) still->respond(200, kJson, body);
      });
    });
  };
  const auto id = call.model->embedding->submit({std::move(request.passages), call.turn, on_end});
  if (!id)
    return call.exchange->refuse(
        Refusal(429, "queue_full", "The server's queue is full. Try again shortly."));
  call.exchange->on_gone([model = call.model, id = *id] { model->embedding->cancel(id); });
}

}  // namespace millrace::api
