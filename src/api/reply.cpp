#include "api/reply.h"

#include <algorithm>
#include <ctime>
#include <format>
#include <utility>

#include "api/choice.h"
#include "base/random.h"
#include "base/system.h"
#include "text/utf8.h"

namespace millrace::api {
namespace {

using coordinator::Ending;

struct GrammarConstraint final : coordinator::Constraint {
  explicit GrammarConstraint(const text::Matcher& start) : matcher(start) {}
  std::vector<std::uint32_t> allowed() override { return matcher.allowed(); }
  void accept(Token token) override { matcher.accept(token); }

  text::Matcher matcher;
};

// Its generations' callbacks keep it alive.
class Reply : public std::enable_shared_from_this<Reply> {
 public:
  Reply(const Backend& backend, std::shared_ptr<const Request> request, std::shared_ptr<Exchange> exchange,
        double arrived_s)
      : backend_(backend),
        request_(std::move(request)),
        exchange_(std::move(exchange)),
        arrived_s_(arrived_s) {
    const bool chat = request_->endpoint == Endpoint::kChat;
    const char* object = !chat              ? "text_completion"
                         : request_->stream ? "chat.completion.chunk"
                                            : "chat.completion";
    opening_ = std::format(R"({}{{"id":"{}-{}","object":"{}","created":{},"model":{},"choices":[)",
                           request_->stream ? "data: " : "", chat ? "chatcmpl" : "cmpl", random_id(24),
                           object, std::time(nullptr), text::json_string(backend.options.model));
  }

  void start() {
    for (const Prompt& prompt : request_->prompts) {
      prompt_tokens_ += std::ssize(prompt.tokens);
      for (int i = 0; i < request_->choices_per_prompt; ++i) {
        if (!submit(prompt, i))
          return fail(Refusal(429, "queue_full", "The server's queue is full. Try again shortly."));
      }
    }
    exchange_->on_gone([weak = weak_from_this()] {
      if (const auto self = weak.lock()) self->abandon("abort");
    });
    if (request_->stream) exchange_->expect_stream();
  }

 private:
  struct Slot {
    ChoiceWriter writer;
    int max_tokens;
    bool first_of_prompt;
    std::shared_ptr<GrammarConstraint> grammar;
    std::optional<coordinator::GenerationId> running;
    int tokens = 0;
    double last_token_s = 0;
  };

  bool submit(const Prompt& prompt, int sibling) {
    const std::size_t index = slots_.size();
    const auto grammar =
        request_->grammar ? std::make_shared<GrammarConstraint>(*request_->grammar) : nullptr;
    slots_.push_back(
        {ChoiceWriter(*request_, backend_.text.tokenizer(), static_cast<int>(index), prompt.echo),
         prompt.max_tokens, sibling == 0, grammar});
    coordinator::Generation generation{prompt.tokens, prompt.max_tokens, request_->stop_tokens,
                                       request_->sampling, grammar};
    if (sibling > 0) generation.sampling.seed = mix(mix(generation.sampling.seed) + sibling);
    generation.on_token = [self = shared_from_this(), index](const sample::Choice& choice) {
      std::shared_ptr(self)->on_token(self->slots_[index], choice);  // Cancelling may destroy this closure.
    };
    generation.on_end = [self = shared_from_this(), index](const coordinator::Outcome& outcome) {
      std::shared_ptr(self)->on_end(self->slots_[index], outcome);
    };
    slots_[index].running = backend_.service.submit(std::move(generation));
    return slots_[index].running.has_value();
  }

  void on_token(Slot& slot, const sample::Choice& choice) {
    if (slot.grammar && !slot.grammar->matcher.problem().empty())
      return fail(
          Refusal(400, "invalid_json_schema", "The reply was stopped: " + slot.grammar->matcher.problem()));
    const double now_s = monotonic_seconds();
    if (slot.tokens++ == 0) {
      backend_.metrics.first_token(now_s - arrived_s_);
    } else {
      backend_.metrics.later_token(now_s - slot.last_token_s);
    }
    slot.last_token_s = now_s;

    // The last token waits for on_end, which follows at once, so that it shares a chunk with the finish
    // reason.
    if (std::ranges::find(request_->stop_tokens, choice.token) != request_->stop_tokens.end()) return;
    // A model's head may be wider than its vocabulary.
    if (choice.token >= 0 && choice.token < backend_.text.tokenizer().size()) slot.writer.add(choice);
    if (slot.tokens == slot.max_tokens) return;
    if (slot.writer.complete()) {
      const coordinator::GenerationId id = *slot.running;
      const coordinator::Outcome outcome{.ending = Ending::kStopToken, .route = backend_.service.route(id)};
      backend_.service.cancel(id);
      cache_use_known_ &= !slot.first_of_prompt;
      return on_end(slot, outcome);
    }
    if (request_->stream) exchange_->stream(chunk(slot));
  }

  void on_end(Slot& slot, const coordinator::Outcome& outcome) {
    slot.running.reset();
    if (outcome.ending == Ending::kUnavailable)
      return fail(Refusal(503, "cluster_unavailable", outcome.message));
    if (slot.first_of_prompt) cached_tokens_ += outcome.cached_tokens;
    ran_out_ |= outcome.ending == Ending::kLength;
    slot.writer.finish(outcome.ending == Ending::kLength, outcome.route);
    if (std::ranges::none_of(slots_, [](const Slot& other) { return other.running.has_value(); }))
      return conclude(slot);
    if (request_->stream) exchange_->stream(chunk(slot));
  }

  std::string& chunk(Slot& slot) {
    json_ = opening_;
    slot.writer.write(json_);
    return json_ += request_->include_usage ? "],\"usage\":null}\n\n" : "]}\n\n";
  }

  void conclude(Slot& last) {
    std::int64_t generated = 0;
    for (const Slot& slot : slots_) generated += slot.tokens;
    backend_.metrics.finished(ran_out_ ? "length" : "stop", monotonic_seconds() - arrived_s_, prompt_tokens_,
                              cached_tokens_);
    const std::string usage = std::format(
        R"(],"usage":{{"prompt_tokens":{},"completion_tokens":{},"total_tokens":{}{}}}}})", prompt_tokens_,
        generated, prompt_tokens_ + generated,
        cache_use_known_ ? std::format(R"(,"prompt_tokens_details":{{"cached_tokens":{}}})", cached_tokens_)
                         : "");
    if (request_->stream) {
      chunk(last);
      if (request_->include_usage) json_ += opening_ + usage + "\n\n";
      return exchange_->end_stream(json_ += "data: [DONE]\n\n");
    }
    json_ = opening_;
    for (Slot& slot : slots_) {
      if (&slot != slots_.data()) json_ += ',';
      slot.writer.write(json_);
    }
    exchange_->respond(200, "application/json", json_ += usage);
  }

  void abandon(const char* reason) {
    for (Slot& slot : slots_) {
      if (const auto id = std::exchange(slot.running, std::nullopt)) backend_.service.cancel(*id);
    }
    backend_.metrics.abandoned(reason);
  }

  void fail(const Refusal& refusal) {
    abandon(refusal.status == 429 ? "shed" : "error");
    exchange_->refuse(refusal);
  }

  Backend backend_;
  std::shared_ptr<const Request> request_;
  std::shared_ptr<Exchange> exchange_;
  double arrived_s_;
  std::string opening_;  // Of the reply, or of each chunk.
  std::string json_;
  std::vector<Slot> slots_;
  std::int64_t prompt_tokens_ = 0;
  std::int64_t cached_tokens_ = 0;
  bool cache_use_known_ = true;  // Only a generation that runs to its own end reports it.
  bool ran_out_ = false;
};

}  // namespace

void start_reply(const Backend& backend, std::shared_ptr<const Request> request,
                 std::shared_ptr<Exchange> exchange, double arrived_s) {
  std::make_shared<Reply>(backend, std::move(request), std::move(exchange), arrived_s)->start();
}

}  // namespace millrace::api
