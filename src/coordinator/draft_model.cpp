#include "coordinator/draft_model.h"

#include <algorithm>
#include <cmath>
#include <list>

#include "base/error.h"
#include "base/system.h"
#include "base/text.h"
#include "engine/engine.h"
#include "sample/sampler.h"

namespace millrace::coordinator {
namespace {

constexpr int kDraftedSequences = 4;
constexpr int kMostDraftContext = 32768;  // Past it, a small model's attention costs what its drafts gain.
constexpr int kCatchUpTokens = 64;        // At a time, so that it can give up between them.

// Models of one family often differ in their padding and in a few special tokens.
void require_same_tokens(const model::ModelFile& draft, const model::ModelFile& target) {
  const std::string key = "tokenizer.ggml.tokens";
  const std::vector<std::string_view> own = draft.metadata().texts(key);
  const std::vector<std::string_view> theirs = target.metadata().texts(key);
  const std::size_t common = std::min(own.size(), theirs.size());
  std::size_t same = 0;
  for (std::size_t i = 0; i < common; ++i) same += own[i] == theirs[i] ? 1 : 0;
  if (100 * same >= 98 * theirs.size()) return;
  throw InputError("--draft: {} has another tokenizer than {}: only {} of the {} tokens have the same number",
                   draft.metadata().file(), target.metadata().file(), same, theirs.size());
}

class DraftModel final : public Drafter {
 public:
  DraftModel(const model::ModelFile& model, int target_vocabulary, int context, const DraftOptions& options)
      : vocabulary_(std::min(model.shape().vocabulary, target_vocabulary)),
        context_(std::min({context, model.shape().context, kMostDraftContext})),
        needs_snapshots_(model.shape().traits.needs_snapshots),
        engine_(engine::load(
            model, {.layers = {0, model.shape().layers},
                    .device = options.device,
                    .threads = options.threads > 0 ? options.threads : std::clamp(usable_cores() / 2, 1, 4),
                    .kv_blocks = kDraftedSequences * (context_ / kKvBlockTokens + 1),
                    .context = context_,
                    .sequences = kDraftedSequences})) {
    for (engine::SequenceId id = 1; id <= kDraftedSequences; ++id) slots_.push_back({id});
  }

  schedule::Drafted guess(const DraftOrder& order, const std::function<bool()>& is_wanted) override {
    schedule::Drafted drafted;
    std::vector<Token> tokens = order.tokens;
    std::ranges::replace_if(tokens, [&](Token token) { return token >= vocabulary_; }, 0);
    if (std::ssize(tokens) + order.count > context_) return drafted;
    Slot& slot = slot_for(order, tokens);
    while (std::ssize(drafted.guesses) < order.count && is_wanted()) {
      const double start_s = monotonic_seconds();
      const auto rest = std::span(tokens).subspan(slot.tokens.size());
      const auto slice = rest.first(std::min<std::size_t>(rest.size(), kCatchUpTokens));
      const bool is_one_step = slice.size() <= 2;
      run(slot, slice, order.certain - 1, slice.size() == rest.size(),
          [&](std::size_t, int, const Logits& logits) {
            const sample::Choice choice = sample::guess(Logits(logits.whole().first(vocabulary_)),
                                                        order.sampling, static_cast<int>(tokens.size()));
            drafted.guesses.push_back({choice.token, std::exp(choice.logprob)});
          });
      if (slot.tokens.size() == tokens.size()) tokens.push_back(drafted.guesses.back().token);
      if (is_one_step) drafted.guess_s = monotonic_seconds() - start_s;
    }
    return drafted;
  }

 private:
  struct Slot {
    engine::SequenceId id = 0;
    schedule::RequestId request = 0;
    std::optional<std::string> cache_group;
    std::vector<Token> tokens;
    int snapshot = 0;
  };

  // The request's own, or an earlier turn's, or the one least recently used; cut back to what it can keep.
  Slot& slot_for(const DraftOrder& order, std::span<const Token> tokens) {
    const auto shared = [&](const Slot& slot) -> std::ptrdiff_t {
      if (slot.request != order.request && (!order.cache_group || slot.cache_group != order.cache_group))
        return 0;
      return std::ranges::mismatch(slot.tokens, tokens.first(tokens.size() - 1)).in1 - slot.tokens.begin();
    };
    auto found = std::ranges::find(slots_, order.request, &Slot::request);
    if (found == slots_.end()) {
      found = std::ranges::max_element(slots_, {}, shared);
      if (2 * shared(*found) <= std::ssize(found->tokens)) found = slots_.begin();
    }
    slots_.splice(slots_.end(), slots_, found);
    Slot& slot = *found;
    std::ptrdiff_t kept = shared(slot);
    if (needs_snapshots_ && kept < std::ssize(slot.tokens)) kept = slot.snapshot <= kept ? slot.snapshot : 0;
    if (kept < slot.snapshot) slot.snapshot = 0;
    slot.tokens.resize(kept);
    slot.request = order.request;
    slot.cache_group = order.cache_group;
    return slot;
  }

  void run(Slot& slot, std::span<const Token> slice, int last_certain, bool samples,
           const engine::LogitsHandler& on_logits) {
    engine::BatchEntry entry{.sequence = slot.id,
                             .position = static_cast<int>(slot.tokens.size()),
                             .tokens = static_cast<int>(slice.size()),
                             .token_ids = slice,
                             .logit_rows = samples ? 1 : 0};
    // It may have to go back as far as the last token that is no guess.
    if (needs_snapshots_ && entry.position <= last_certain)
      slot.snapshot = entry.snapshots[kDraftSnapshot] = entry.position;
    std::vector<Token> held = std::exchange(slot.tokens, {});  // If it throws, nothing is kept.
    engine_->run({&entry, 1}, on_logits);
    held.insert(held.end(), slice.begin(), slice.end());
    slot.tokens = std::move(held);
  }

  int vocabulary_;
  int context_;
  bool needs_snapshots_;
  std::unique_ptr<engine::Engine> engine_;
  std::list<Slot> slots_;  // The least recently used first.
};

}  // namespace

std::unique_ptr<Drafter> load_draft_model(const model::ModelFile& draft, const model::ModelFile& target,
                                          int context_tokens, const DraftOptions& options) {
  require_same_tokens(draft, target);
  return std::make_unique<DraftModel>(draft, target.shape().vocabulary, context_tokens, options);
}

}  // namespace millrace::coordinator
