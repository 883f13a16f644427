#include "api/next_turns.h"

#include "base/budget.h"
#include "base/log.h"
#include "base/system.h"
#include "text/prefixes.h"

namespace millrace::api {
namespace {

constexpr int kMostAtOnce = 16;
constexpr double kLongestWaitS = 120;
constexpr double kWritingSeconds = 5;
constexpr std::uint64_t kWritingBytes = 256'000'000;
// The end of a reply's turn and the opening of the next take about this many tokens, which are not worth a
// request of their own.
constexpr int kLeastNewTokens = 16;

// The start of the next prompt, or nothing if the cache has nearly all of it.
std::vector<Token> uncached_start(const text::ChatTemplate& chat, const Request& request,
                                  const text::Message& reply, std::span<const Token> reply_tokens,
                                  std::size_t context) try {
  const Budget budget({kWritingSeconds, kWritingBytes});
  std::vector<Token> next = text::next_prompt_start(chat, *request.conversation, reply, context);
  std::vector<Token> cached = request.prompts[0].tokens;
  cached.insert(cached.end(), reply_tokens.begin(), reply_tokens.end());
  const auto new_tokens = next.end() - std::ranges::mismatch(next, cached).in1;
  return new_tokens >= kLeastNewTokens && next.size() < context ? next : std::vector<Token>();
} catch (const std::exception& error) {
  log::debug("the next turn is not prepared: {}", error.what());
  return {};
}

}  // namespace

void NextTurns::prepare(const std::shared_ptr<Model>& model, std::shared_ptr<const Request> request,
                        std::string user, text::Message reply, std::vector<Token> reply_tokens) {
  if (writing_ + std::ssize(running_) >= kMostAtOnce) return;
  ++writing_;
  // The other thread must not be the last to hold the model.
  transport_.offload(Lane::kBatch, [this, weak = std::weak_ptr(model), text = model->text,
                                    context = model->served.context_tokens(), request = std::move(request),
                                    user = std::move(user), reply = std::move(reply),
                                    reply_tokens = std::move(reply_tokens)] {
    transport_.defer([this, weak, user, cache_group = request->cache_group,
                      tokens = uncached_start(text->chat(), *request, reply, reply_tokens, context)] {
      --writing_;
      if (const auto model = weak.lock(); model && !tokens.empty())
        submit({model, tokens, monotonic_seconds() + kLongestWaitS}, cache_group, user);
    });
  });
}

void NextTurns::submit(Work work, const std::optional<std::string>& cache_group, const std::string& user) {
  const auto place = running_.insert(running_.end(), std::move(work));
  // The work is dropped later, since it may be the last to hold the model that is calling.
  const auto on_end = [place](const coordinator::Outcome&) { place->deadline_s = 0; };
  const auto id = place->model->language->submit({.prompt = place->tokens,
                                                  .cache_group = cache_group,
                                                  .turn = {user, 0, true},
                                                  .on_token = [](const sample::Choice&) {},
                                                  .on_end = on_end});
  place->id = id.value_or(0);
  if (!id) running_.erase(place);
}

void NextTurns::cancel_if(const std::function<bool(const Work&)>& is_unwanted) {
  std::erase_if(running_, [&](const Work& work) {
    if (!is_unwanted(work)) return false;
    work.model->language->cancel(work.id);
    return true;
  });
}

void NextTurns::yield_to(const Model& model, std::span<const Token> prompt) {
  cancel_if([&](const Work& work) {
    return work.model.get() == &model && std::ranges::mismatch(work.tokens, prompt).in1 == work.tokens.end();
  });
}

void NextTurns::tick() {
  cancel_if([now_s = monotonic_seconds()](const Work& work) { return now_s > work.deadline_s; });
}

}  // namespace millrace::api
