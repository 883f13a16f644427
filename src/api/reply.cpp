#include "api/reply.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <format>
#include <utility>

#include "api/constraint.h"
#include "base/random.h"
#include "base/system.h"

namespace millrace::api {
namespace {

using coordinator::Ending;
using Enforcement = text::ReplyFormat::Enforcement;
using End = text::ReplyReader::End;

Refusal unfollowable(const std::string& cause) {
  return {400, "invalid_json_schema",
          std::format("The reply was stopped, since its schema cannot be followed: {}.", cause)};
}

// Its generations' callbacks keep it alive.
class Reply : public std::enable_shared_from_this<Reply> {
 public:
  Reply(const Backend& backend, const Call& call, std::shared_ptr<const Request> request)
      : backend_(backend),
        model_(call.model),
        turn_(call.turn),
        request_(std::move(request)),
        exchange_(call.exchange),
        writer_(request_->make_writer(*request_)),
        arrived_s_(call.arrived_s) {}

  void start(const Call& call) {
    backend_.open_requests.open(request_->id, call,
                                {std::bind_front(&Reply::status, shared_from_this()),
                                 std::bind_front(&Reply::fail, shared_from_this())});
    std::int64_t certain_tokens = 0;
    for (const Prompt& prompt : request_->prompts) {
      usage_.prompt += std::ssize(prompt.tokens);
      for (int sibling = 0; sibling < request_->choices_per_prompt; ++sibling) {
        Slot& slot = slots_.emplace_back(prompt, sibling,
                                         text::ReplyReader(request_->format, model_->text->tokenizer()));
        slot.update = {static_cast<int>(slots_.size()) - 1, {.text = prompt.echo}};
        if (request_->grammar)
          slot.grammar = std::make_shared<GrammarConstraint>(*request_->grammar, request_->first_mask);
        if (request_->scores_prompts) held_tokens_ += std::ssize(prompt.tokens);
        if (request_->ignores_eos && !request_->stream) certain_tokens += prompt.max_tokens;
      }
    }
    if (!has_room(held_tokens_ + certain_tokens)) return;
    for (Slot& slot : slots_) {
      if (!submit(slot)) return;
    }
    exchange_->on_gone([weak = weak_from_this()] {
      if (const auto self = weak.lock()) self->abandon("abort", "client_left");
    });
    if (!request_->stream) return;
    exchange_->expect_stream([weak = weak_from_this()] {
      if (const auto self = weak.lock()) self->keep_alive();
    });
  }

 private:
  struct Slot {
    const Prompt& prompt;
    int sibling;
    text::ReplyReader reader;
    Update update;                               // What has not been written.
    std::shared_ptr<GrammarConstraint> grammar;  // Null once the rest of the reply can only be text.
    std::optional<coordinator::GenerationId> running;
    std::vector<Token> screened;  // Tokens that have passed the grammar, and are on their way to on_token.
    int tokens = 0;
    double last_token_s = 0;
  };

  bool submit(Slot& slot) {
    backend_.next_turns.yield_to(*model_, slot.prompt.tokens);
    coordinator::Generation generation{.prompt = slot.prompt.tokens,
                                       .max_tokens = std::max(1, slot.prompt.max_tokens),
                                       .stop_tokens = request_->stop_tokens,
                                       .sampling = request_->sampling,
                                       .constraint = slot.grammar,
                                       .cache_group = request_->cache_group,
                                       .system_tokens = slot.prompt.system_tokens,
                                       .turn = turn_};
    if (slot.sibling > 0) generation.sampling.seed = mix(mix(generation.sampling.seed) + slot.sibling);
    if (request_->format.enforcement == Enforcement::kInCalls)
      generation.screen = [self = shared_from_this(), &slot](Token token) { return screen(slot, token); };
    if (request_->scores_prompts) {
      generation.on_prompt = [&slot](std::vector<sample::Choice> scores) {
        slot.update.tokens = std::move(scores);
        slot.update.tokens.insert(slot.update.tokens.begin(), {slot.prompt.tokens[0], NAN});
      };
    }
    generation.on_token = [self = shared_from_this(), &slot](const sample::Choice& choice) {
      std::shared_ptr(self)->on_token(slot, choice);  // Cancelling may destroy this closure.
    };
    generation.on_end = [self = shared_from_this(), &slot](const coordinator::Outcome& outcome) {
      std::shared_ptr(self)->on_end(slot, outcome);
    };
    slot.running = model_->language->submit(std::move(generation));
    if (!slot.running) fail(Refusal(429, "queue_full", "The server's queue is full. Try again shortly."));
    return slot.running.has_value();
  }

  bool has_room(std::int64_t tokens) {
    const std::int64_t limit = backend_.options.limits.held_values;
    if (tokens * std::max(1, 1 + request_->sampling.logprobs) <= limit) return true;
    fail(Refusal(
        400, "reply_too_large",
        std::format(
            "A reply that is not streamed, or the scores of its prompts, may have at most {} tokens and "
            "alternatives. Stream it, or ask for less.",
            limit)));
    return false;
  }

  // False if the token breaks a call. It is then drawn again, and the rest of the reply is held to the
  // grammar. Until then no mask is needed, so the cluster can guess tokens and run ahead.
  static bool screen(Slot& slot, Token token) {
    using Place = text::ReplyReader::Place;
    if (slot.grammar && !slot.grammar->follow(token)) {
      const Place place = slot.reader.place_of(slot.screened, token);
      if (place == Place::kInCall || slot.grammar->is_broken()) return false;
      if (place == Place::kPastCalls) slot.grammar.reset();
    }
    slot.screened.push_back(token);
    return true;
  }

  void on_token(Slot& slot, const sample::Choice& choice) {
    if (slot.tokens == 0 && slot.sibling == 0)
      usage_.cached += model_->language->cached_tokens(*slot.running);
    if (slot.prompt.max_tokens == 0) return on_end(slot, stop(slot, Ending::kLength));
    if (!slot.screened.empty()) slot.screened.erase(slot.screened.begin());
    const double now_s = monotonic_seconds();
    if (turn_.is_batch) {
      model_->metrics.batch_token();
    } else {
      slot.tokens == 0 ? model_->metrics.first_token(now_s - arrived_s_)
                       : model_->metrics.later_token(now_s - slot.last_token_s);
    }
    slot.last_token_s = now_s;
    ++slot.tokens;
    if (!request_->stream && !has_room(++held_tokens_)) return;

    // The last token waits for on_end, which follows at once, so that it shares a chunk with the finish
    // reason.
    const bool ends = std::ranges::count(request_->stop_tokens, choice.token) > 0;
    // Those who score prompts take the last entry to be the reply's.
    if (request_->sampling.logprobs >= 0 && (!ends || request_->scores_prompts))
      slot.update.tokens.push_back(choice);
    if (ends) return;
    slot.reader.push(choice.token);
    if (may_go_on()) tokens_.push_back(choice.token);
    if (slot.tokens == slot.prompt.max_tokens) return;
    if (request_->stream || !request_->format.stops.empty() || request_->format.ends_with_first_call)
      slot.reader.read(slot.update.delta, End::kNotYet);
    if (slot.reader.is_over()) return on_end(slot, stop(slot));
    if (request_->stream) send(slot);
  }

  coordinator::Outcome stop(Slot& slot, Ending ending = Ending::kStopToken) {
    coordinator::Outcome outcome =
        model_->language->cancel(std::exchange(slot.running, std::nullopt).value_or(0));
    outcome.ending = ending;
    return outcome;
  }

  void on_end(Slot& slot, const coordinator::Outcome& outcome) {
    slot.running.reset();
    if (outcome.ending == Ending::kUnavailable)
      return fail(Refusal(503, "cluster_unavailable", outcome.message));
    if (outcome.ending == Ending::kUnfollowable) return fail(unfollowable(outcome.message));
    if (outcome.ending == Ending::kCutShort) {
      return fail(
          Refusal(503, kContextReduced,
                  std::format("The request is too long for now: {}. Try again once the cluster is whole.",
                              outcome.message)));
    }
    const int context = model_->language->context_tokens();
    const std::int64_t length = std::ssize(slot.prompt.tokens) + slot.tokens;
    // It was read before the cluster had formed, against the model's own context.
    const bool fills_context = outcome.ending == Ending::kEndOfContext || length >= context;
    if (slot.tokens == 0 && fills_context) return fail(too_long(length, context, ""));

    const bool is_cut_off = outcome.ending != Ending::kStopToken;
    slot.reader.read(slot.update.delta, is_cut_off ? End::kCutOff : End::kWhole);
    Finish finish{slot.reader.calls() > 0 ? Finish::Reason::kCalls : Finish::Reason::kStop,
                  slot.reader.stop(), outcome.route};
    if (is_cut_off) finish.reason = fills_context ? Finish::Reason::kEndOfContext : Finish::Reason::kLength;
    if (!finish.stop.empty()) finish.reason = Finish::Reason::kStopString;
    ran_out_ |= finish.is_cut_off();
    slot.update.finish = std::move(finish);
    usage_.generated += slot.tokens;
    usage_.reasoning += slot.reader.reasoning_tokens();
    if (++finished_ == slots_.size()) return conclude(slot);
    if (request_->stream) send(slot);
  }

  // Empties text_, and begins the reply there if nothing has been written yet.
  void start_writing(const Usage& usage) {
    text_.clear();
    if (!std::exchange(has_begun_, true)) writer_->begin(usage, text_);
  }

  void keep_alive() {
    Usage usage = usage_;
    if (const Slot& first = slots_.front(); first.tokens == 0 && first.running)
      usage.cached = model_->language->cached_tokens(*first.running);
    start_writing(usage);
    writer_->keep_alive(text_);
    exchange_->stream(text_);
  }

  // Whether the client is likely to send the reply back in a next turn.
  [[nodiscard]] bool may_go_on() const {
    return request_->conversation && !request_->conversation->continues && slots_.size() == 1 &&
           !turn_.is_batch;
  }

  void remember(const text::Delta& delta) {
    if (!may_go_on()) return;
    message_.reasoning += delta.reasoning;
    message_.content += delta.text;
    for (const text::Delta::Call& call : delta.calls) {
      message_.calls.resize(std::max<std::size_t>(message_.calls.size(), call.index + 1));
      message_.calls[call.index].name += call.name;
      message_.calls[call.index].arguments += call.arguments;
    }
  }

  void send(Slot& slot) {
    Update& update = slot.update;
    start_writing(usage_);
    remember(update.delta);
    writer_->write(update, text_);
    update.delta.reasoning.clear();
    update.delta.text.clear();
    update.delta.calls.clear();
    update.tokens.clear();
    if (!text_.empty()) exchange_->stream(text_);
  }

  [[nodiscard]] OpenRequests::Status status() const {
    OpenRequests::Status status{.prompt_tokens = usage_.prompt, .cached_tokens = usage_.cached};
    for (const Slot& slot : slots_) {
      const coordinator::RequestProgress progress =
          slot.running ? model_->language->progress(*slot.running) : coordinator::RequestProgress{};
      status.is_running |= progress.is_running;
      status.output_tokens += slot.tokens;
      if (slot.sibling > 0) continue;
      status.prompt_tokens_done +=
          slot.running ? progress.prompt_tokens_done : std::ssize(slot.prompt.tokens);
      if (slot.running && slot.tokens == 0)
        status.cached_tokens += model_->language->cached_tokens(*slot.running);
    }
    return status;
  }

  void conclude(const Slot& last) {
    model_->metrics.finished(ran_out_ ? "length" : "stop",
                             turn_.is_batch ? std::nullopt : std::optional(monotonic_seconds() - arrived_s_),
                             usage_.prompt, usage_.cached);
    backend_.open_requests.close(request_->id, ran_out_ ? "length" : "stop", true);
    start_writing(usage_);
    for (const Slot& slot : slots_) {
      if (!request_->stream || &slot == &last) writer_->write(slot.update, text_);
    }
    writer_->end(usage_, text_);
    remember(last.update.delta);
    if (may_go_on())
      backend_.next_turns.prepare(model_, request_, turn_.user, std::move(message_), std::move(tokens_));
    request_->stream ? exchange_->end_stream(text_) : exchange_->respond(200, "application/json", text_);
  }

  // `reason` is for the metrics, and `outcome` for the log.
  void abandon(const char* reason, std::string_view outcome) {
    for (Slot& slot : slots_) {
      if (slot.running) stop(slot);
    }
    model_->metrics.abandoned(reason);
    const bool has_output = std::ranges::any_of(slots_, [](const Slot& slot) { return slot.tokens > 0; });
    backend_.open_requests.close(request_->id, outcome, has_output || finished_ > 0);
  }

  void fail(const Refusal& refusal) {
    abandon(refusal.status == 429 ? "shed" : "error", refusal.code);
    exchange_->refuse(refusal);
  }

  Backend backend_;
  std::shared_ptr<Model> model_;
  coordinator::Turn turn_;
  std::shared_ptr<const Request> request_;
  std::shared_ptr<Exchange> exchange_;
  std::unique_ptr<ReplyWriter> writer_;
  double arrived_s_;
  std::deque<Slot> slots_;
  std::size_t finished_ = 0;
  std::int64_t held_tokens_ = 0;
  Usage usage_;
  bool ran_out_ = false;
  bool has_begun_ = false;
  std::string text_;
  text::Message message_{"assistant"};  // The reply so far and its tokens, if may_go_on().
  std::vector<Token> tokens_;
};

}  // namespace

void start_reply(const Backend& backend, const Call& call, std::shared_ptr<const Request> request) {
  std::make_shared<Reply>(backend, call, std::move(request))->start(call);
}

}  // namespace millrace::api
