#include "worker/job_runners.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/log.h"
#include "sample/sampler.h"

namespace millrace::worker {
namespace {

constexpr int kCatchUpTokens = 64;  // The most tokens of a conversation that a draft model reads in one run.

}  // namespace

void EmbedRunner::receive(wire::EmbedT job) {
  const auto place = job.is_batch ? jobs_.end() : std::ranges::find(jobs_, true, &wire::EmbedT::is_batch);
  jobs_.insert(place, std::move(job));
}

Run EmbedRunner::run() {
  const wire::EmbedT job = std::move(jobs_.front());
  jobs_.pop_front();
  wire::EmbeddedT embedded{.stage = id_, .job = job.job};
  Run run;
  try {
    for (const auto& passage : job.passages) {
      std::ranges::copy(loaded_.embed(passage->tokens, passage->second), std::back_inserter(embedded.values));
      run.tokens += static_cast<int>(passage->tokens.size());
    }
  } catch (const std::exception& error) {
    embedded.error = error.what();
  }
  run.answer = wire::encode(std::move(embedded));
  return run;
}

DraftRunner::DraftRunner(StageId id, Loaded loaded, Clock now_s)
    : JobRunner(id, std::move(loaded)), now_s_(std::move(now_s)) {
  for (int slot = 1; slot <= loaded_.drafting->slots; ++slot)
    slots_.push_back({static_cast<engine::SequenceId>(slot)});
}

void DraftRunner::receive(wire::DraftT order) {
  std::erase_if(jobs_, [&](const Job& job) { return job.order.request == order.request; });
  if (order.count < 1 || order.tokens.empty() || !order.sampling) return;
  std::ranges::replace_if(
      order.tokens, [&](Token token) { return token >= loaded_.drafting->vocabulary; }, 0);
  wire::DraftedT drafted{.stage = id_, .request = order.request, .order = order.order};
  jobs_.push_back({std::move(order), std::move(drafted)});
}

Run DraftRunner::run() {
  Job& job = jobs_.front();
  if (job.slot == nullptr) job.slot = &slot_for(job.order);
  Run run;
  try {
    run.tokens = step(job);
    if (std::ssize(job.drafted.guesses) < job.order.count) return run;
  } catch (const Error& error) {
    log::warning("the draft model failed, and a request goes on without it: {}", error.what());
    clear(*job.slot);
  }
  run.answer = wire::encode(std::move(job.drafted));
  jobs_.pop_front();
  return run;
}

// Chooses the request's own slot, or else that of an earlier turn of its conversation, or else the least
// recently used. The slot is cut back to the tokens whose KV can be reused.
DraftRunner::Slot& DraftRunner::slot_for(const wire::DraftT& order) {
  const auto cache_group = order.is_cached ? std::optional(order.cache_group) : std::nullopt;
  const auto shared = [&](const Slot& slot) -> std::ptrdiff_t {
    if (slot.request != order.request && (!cache_group || slot.cache_group != cache_group)) return 0;
    const auto all_but_last = std::span(order.tokens).first(order.tokens.size() - 1);
    return std::ranges::mismatch(slot.tokens, all_but_last).in1 - slot.tokens.begin();
  };
  auto found = std::ranges::find(slots_, order.request, &Slot::request);
  if (found == slots_.end()) {
    found = std::ranges::max_element(slots_, {}, shared);
    if (2 * shared(*found) <= std::ssize(found->tokens)) found = slots_.begin();
  }
  slots_.splice(slots_.end(), slots_, found);
  Slot& slot = *found;
  std::ptrdiff_t kept = shared(slot);
  if (loaded_.drafting->needs_snapshots && kept < std::ssize(slot.tokens))
    kept = slot.snapshot <= kept ? slot.snapshot : 0;
  if (kept < slot.snapshot) slot.snapshot = 0;
  slot.tokens.resize(kept);
  slot.request = order.request;
  slot.cache_group = cache_group;
  return slot;
}

void DraftRunner::clear(Slot& slot) const {
  loaded_.engine->release(slot.id);
  slot = {slot.id};
}

// Runs the job's next few tokens, and drafts a token if that reaches their end. Returns how many tokens it
// ran.
int DraftRunner::step(Job& job) {
  const double start_s = now_s_();
  Slot& slot = *job.slot;
  std::vector<Token>& tokens = job.order.tokens;
  const auto rest = std::span(tokens).subspan(slot.tokens.size());
  const auto slice = rest.first(std::min<std::size_t>(rest.size(), kCatchUpTokens));
  engine::BatchEntry entry{.sequence = slot.id,
                           .position = static_cast<int>(slot.tokens.size()),
                           .tokens = static_cast<int>(slice.size()),
                           .token_ids = slice,
                           .logit_rows = slice.size() == rest.size() ? 1 : 0};
  // Draft tokens may be rejected, so the snapshot is kept at or before the last real token.
  if (loaded_.drafting->needs_snapshots && entry.position < job.order.certain)
    slot.snapshot = entry.snapshots[kDraftSnapshot] = entry.position;
  for (Slot& other : slots_) {
    if (&other != &slot && !loaded_.engine->has_room({&entry, 1})) clear(other);
  }
  loaded_.engine->run({&entry, 1}, [&](std::size_t, int, const Logits& logits) {
    const sample::Choice choice =
        sample::guess(Logits(logits.whole().first(loaded_.drafting->vocabulary)),
                      sampling_of(*job.order.sampling), static_cast<int>(tokens.size()));
    job.drafted.guesses.emplace_back(choice.token, std::exp(choice.logprob));
  });
  slot.tokens.insert(slot.tokens.end(), slice.begin(), slice.end());
  if (entry.logit_rows > 0) tokens.push_back(job.drafted.guesses.back().token());
  if (entry.tokens <= 2) job.drafted.guess_s = static_cast<float>(now_s_() - start_s);
  return entry.tokens;
}

Loaded DraftRunner::retire() && {
  for (Slot& slot : slots_) clear(slot);
  return std::move(loaded_);
}

}  // namespace millrace::worker
