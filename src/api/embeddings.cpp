#include "api/embeddings.h"

#include <nlohmann/json.hpp>

#include <cmath>
#include <format>
#include <numeric>

#include "api/base64.h"
#include "base/budget.h"
#include "base/system.h"

namespace millrace::api {
namespace {

// OpenAI's own limits.
constexpr std::size_t kMostPassages = 2048;
constexpr std::int64_t kMostPassageTokens = 300'000;

// Parameters of vLLM and Jina that would change the answer, with the values that do not.
constexpr std::string_view kUnsupported = R"({
  "add_special_tokens": true, "use_activation": true, "activation": true, "embed_dtype": "float32",
  "endianness": "native", "messages": null, "instruction": "", "chat_template": null, "chat_template_kwargs": {},
  "task": null, "late_chunking": false, "embedding_type": "float", "max_chunks_per_doc": null, "rank_fields": null
})";

void refuse_unsupported_for_passages(const Field& body) {
  static const Json kNeutral = parse_json(kUnsupported, "unsupported parameters");
  refuse_unsupported(body, kNeutral);
}

// How long a passage may be, and whether a longer one is cut or refused. The parameters are vLLM's.
struct Length {
  Length(const Field& body, const Model& model, int context)
      : cuts(body["truncate_prompt_tokens"] || model.passage_settings.truncates) {
    const int asked =
        body["truncate_prompt_tokens"].integer(-1, -1, INT_MAX);  // -1 is the model's own limit.
    most = asked > 0 ? std::min(asked, context) : context;
    const std::string side = body["truncation_side"].text_or(model.habits.cuts_start ? "left" : "right");
    if (side != "left" && side != "right") body["truncation_side"].refuse("must be left or right");
    cuts_start = side == "left";
  }

  // What the texts may have, beside what the model puts round them.
  [[nodiscard]] std::size_t room(const Passage& empty, const Field& source) const {
    if (empty.tokens.size() >= most) refuse(source);
    return most - empty.tokens.size();
  }
  // How many tokens of a text must be read to keep `kept` of them.
  [[nodiscard]] std::size_t reach(std::size_t kept) const { return cuts && cuts_start ? SIZE_MAX : kept; }

  void cut(std::vector<Token>& tokens, std::size_t kept, const Field& source) const {
    if (tokens.size() <= kept) return;
    if (!cuts) refuse(source);
    if (cuts_start) tokens.erase(tokens.begin(), tokens.end() - static_cast<std::ptrdiff_t>(kept));
    tokens.resize(kept);
  }
  [[noreturn]] void refuse(const Field& source) const {
    source.refuse(
        std::format("is too long: this model's maximum context length is {} tokens. Send less, or have "
                    "it cut: with \"truncate_prompt_tokens\": -1, or for every client by serving the "
                    "model with --truncate-embeddings",
                    most),
        "context_length_exceeded");
  }

  bool cuts;
  bool cuts_start;
  std::size_t most;
};

Passage read_text_passage(const Field& item, const text::PassageTokenizer& tokenizer, const Length& length) {
  const std::size_t room = length.room(tokenizer.frame({}), item);
  std::vector<Token> tokens = tokenizer.encode(item.text(), length.reach(room));
  length.cut(tokens, room, item);
  return tokenizer.frame(tokens);
}

// Ids of another vocabulary would give a vector that means nothing, and only the tokens at their ends tell.
Passage read_token_passage(const Field& item, const Model& model, const Length& length) {
  const text::PassageTokenizer& tokenizer = *model.passages;
  const std::vector<Field> ids = item.items(kMostPassageTokens);
  std::vector<Token> tokens;
  for (const Field& id : ids) {
    if (!id) id.refuse("must be a token id");
    tokens.push_back(id.integer(0, 0, INT_MAX));
  }
  if (tokens.empty()) item.refuse("is empty");
  const std::span<const Token> before = tokenizer.before();
  const std::span<const Token> after = tokenizer.after();
  const std::size_t ends = before.size() + after.size();
  const bool is_framed = ends > 0 && tokens.size() >= ends &&
                         std::ranges::equal(std::span(tokens).first(before.size()), before) &&
                         std::ranges::equal(std::span(tokens).last(after.size()), after);
  if (!is_framed && !model.passage_settings.takes_raw_tokens) {
    item.refuse(
        "holds token ids without this model's own start and end tokens, so they may be another vocabulary's. "
        "Send "
        "text: LangChain's OpenAIEmbeddings does with check_embedding_ctx_length=False. To have such ids "
        "read as "
        "they are, serve the model with --allow-raw-token-ids");
  }
  for (const Field& id : ids) static_cast<void>(id.integer(0, 0, tokenizer.size() - 1));
  if (!is_framed) {
    length.cut(tokens, length.most, item);
    return {tokens};
  }
  tokens = {tokens.begin() + std::ssize(before), tokens.end() - std::ssize(after)};
  length.cut(tokens, length.room(tokenizer.frame({}), item), item);
  return tokenizer.frame(tokens);
}

// As `tokenizers` does it: the shorter text stays whole if it can have half of the room.
void cut_pair(std::vector<Token>& query, std::vector<Token>& document, std::size_t room, const Length& length,
              const Field& source) {
  if (query.size() + document.size() <= room) return;
  const bool query_is_longer = query.size() > document.size();
  std::vector<Token>& shorter = query_is_longer ? document : query;
  length.cut(shorter, room / 2, source);
  length.cut(query_is_longer ? query : document, room - shorter.size(), source);
}

void add_passage(EmbeddingRequest& request, Passage passage, const Field& source) {
  Budget::check();
  request.tokens += std::ssize(passage.tokens);
  if (request.tokens > kMostPassageTokens)
    source.refuse(std::format("takes the request past its limit of {} tokens", kMostPassageTokens));
  request.passages.push_back(std::move(passage));
}

Json written_vector(std::span<const float> values, bool keeps_length, bool as_base64) {
  const double length = std::sqrt(std::transform_reduce(values.begin(), values.end(), 0.0, std::plus(),
                                                        [](double value) { return value * value; }));
  std::vector<float> scaled(values.begin(), values.end());
  for (float& value : scaled)
    value = keeps_length ? value : static_cast<float>(value / std::max(length, 1e-30));
  if (!as_base64) return scaled;
  return to_base64({reinterpret_cast<const char*>(scaled.data()), scaled.size() * sizeof(float)});
}

Json usage_of(std::int64_t tokens) { return {{"prompt_tokens", tokens}, {"total_tokens", tokens}}; }

}  // namespace

EmbeddingRequest read_embeddings(const Field& body, const Model& model, const std::string& name,
                                 int context) {
  refuse_unsupported_for_passages(body);
  const Length length(body, model, context);
  const Field input = body["input"];
  if (input.json().empty()) input.refuse("is empty");
  const bool is_one = !input.json().is_array() || input.json()[0].is_number();
  EmbeddingRequest request{.priority = read_priority(body)};
  for (const Field& item : is_one ? std::vector{input} : input.items(kMostPassages)) {
    Passage passage = item.json().is_array() ? read_token_passage(item, model, length)
                                             : read_text_passage(item, *model.passages, length);
    if (passage.tokens.empty()) item.refuse("is empty");
    add_passage(request, std::move(passage), item);
  }
  const std::string format = body["encoding_format"].text_or("float");
  if (format != "float" && format != "base64") body["encoding_format"].refuse("must be float or base64");
  const std::size_t dimensions = body["dimensions"].integer(model.habits.dimensions, 1, model.width);
  const bool keeps_length = !body["normalize"].flag(body["normalized"].flag(!model.habits.keeps_length));
  request.write = [name, format, dimensions, keeps_length, width = model.width,
                   tokens = request.tokens](const std::vector<float>& values) {
    Json data = Json::array();
    for (std::size_t at = 0; at < values.size(); at += width) {
      data.push_back({{"object", "embedding"},
                      {"index", data.size()},
                      {"embedding", written_vector(std::span(values).subspan(at, dimensions), keeps_length,
                                                   format == "base64")}});
    }
    return dump_json(
        {{"object", "list"}, {"data", std::move(data)}, {"model", name}, {"usage", usage_of(tokens)}});
  };
  return request;
}

EmbeddingRequest read_rerank(const Field& body, const Model& model, const std::string& name, int context) {
  const text::PassageTokenizer& tokenizer = *model.passages;
  refuse_unsupported_for_passages(body);
  const Length length(body, model, context);
  const std::size_t room = length.room(tokenizer.frame({}, {}), body["query"]);
  // A text with a limit of its own is cut to it first, and loses its end.
  const auto encode = [&](const std::string& text, const char* own_limit, std::size_t reach) {
    const std::size_t most = body[own_limit].integer(0, 0, INT_MAX);
    std::vector<Token> tokens = tokenizer.encode(text, most > 0 ? std::min(most, reach) : reach);
    if (most > 0 && tokens.size() > most) tokens.resize(most);
    return tokens;
  };
  const std::vector<Token> whole_query =
      encode(body["query"].text(), "max_tokens_per_query", length.cuts ? kMostPassageTokens : room);
  if (std::ssize(whole_query) > kMostPassageTokens)
    body["query"].refuse(std::format("has more than {} tokens", kMostPassageTokens));
  if (body["documents"].json().empty()) body["documents"].refuse("is empty");
  EmbeddingRequest request{.priority = read_priority(body)};
  std::vector<std::string> texts;
  for (const Field& item : body["documents"].items(kMostPassages)) {
    texts.push_back((item.json().is_object() ? item["text"] : item).text());
    std::vector<Token> query = whole_query;
    std::vector<Token> document =
        encode(texts.back(), "max_tokens_per_doc", length.reach(std::max(room, query.size())));
    cut_pair(query, document, room, length, item);
    add_passage(request, tokenizer.frame(query, document), item);
  }
  const std::size_t top = body["top_n"].integer(0, 0, INT_MAX);
  request.write = [name, top, texts = std::move(texts), echoes = body["return_documents"].flag(true),
                   squashes = !model.habits.gives_probabilities,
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
  const std::string id = random_id("embed-");
  const auto fail = [backend, call, id](const Refusal& refusal) {
    call.model->metrics.abandoned(refusal.status == 429 ? "shed" : "error");
    backend.open_requests.close(id, refusal.code, false);
    call.exchange->refuse(refusal);
  };
  const auto on_end = [backend, call, id, fail, write = std::move(request.write), tokens = request.tokens](
                          std::vector<float> values, const std::string& failure) {
    if (!failure.empty()) return fail(Refusal(503, "cluster_unavailable", failure));
    if (!std::ranges::all_of(values, [](float value) { return std::isfinite(value); })) {
      return fail(Refusal(422, "not_finite",
                          "The model's numbers overflowed on this input, so there is no result. "
                          "Serve it from 32-bit weights, with --quantize f32."));
    }
    call.model->metrics.finished(
        "stop", call.turn.is_batch ? std::nullopt : std::optional(monotonic_seconds() - call.arrived_s),
        tokens, 0);
    backend.open_requests.close(id, "stop", true);
    Transport& transport = backend.transport;
    transport.offload(Lane::kQuick, [&transport, exchange = std::weak_ptr(call.exchange), write,
                                     values = std::move(values)] {
      transport.defer([exchange, body = write(values)] {
        if (const auto still = exchange.lock()) still->respond(200, kJson, body);
      });
    });
  };
  const auto running = call.model->embedding->submit({std::move(request.passages), call.turn, on_end});
  const auto status = [model = call.model, running, tokens = request.tokens] {
    const coordinator::RequestProgress progress = model->embedding->progress(running.value_or(0));
    return OpenRequests::Status{progress.is_running, tokens, progress.prompt_tokens_done};
  };
  const auto cancel = [model = call.model, running, fail](const Refusal& refusal) {
    model->embedding->cancel(*running);
    fail(refusal);
  };
  backend.open_requests.open(id, call, {status, cancel});
  if (!running) return fail(Refusal(429, "queue_full", "The server's queue is full. Try again shortly."));
  call.exchange->on_gone([backend, model = call.model, id, running] {
    model->embedding->cancel(*running);
    backend.open_requests.close(id, "client_left", false);
  });
}

}  // namespace millrace::api
