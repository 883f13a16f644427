#include "model_worker.h"

#include <algorithm>
#include <utility>

#include "base/random.h"

namespace millrace::schedule {
namespace {

std::uint64_t hash_of(std::span<const Token> tokens) {
  std::uint64_t hash = 1;
  for (const Token token : tokens) hash = hash * 1'000'003 + token;
  return mix(hash);
}

int blocks_for(std::int64_t tokens) {
  return static_cast<int>((tokens + kKvBlockTokens - 1) / kKvBlockTokens);
}

SequenceId source_of(const Pass& pass) {
  return pass.opens && pass.parent != 0 ? pass.parent : pass.sequence;
}

}  // namespace

Token next_token(std::span<const Token> tokens) {
  constexpr std::size_t kPeriod = 7;
  const std::uint64_t hash = hash_of(tokens);
  if (hash % 97 == 0) return kStopToken;
  if (hash % 9 != 0 && tokens.size() >= kPeriod) return tokens[tokens.size() - kPeriod];
  return static_cast<Token>(1 + (hash >> 32) % 500);
}

std::vector<Guess> guess_after(std::vector<Token> tokens, int count) {
  std::vector<Guess> guesses;
  while (std::ssize(guesses) < count) {
    const std::uint64_t hash = hash_of(tokens) >> 8;
    tokens.push_back(hash % 5 == 0 ? 1 : next_token(tokens));
    guesses.push_back({tokens.back(), static_cast<float>(hash % 11) / 10});
  }
  return guesses;
}

ModelWorker::ModelWorker(Stage stage, int model_layers, bool needs_snapshots)
    : stage_(std::move(stage)),
      model_layers_(model_layers),
      needs_snapshots_(needs_snapshots),
      queue_(stage_.limits) {}

void ModelWorker::receive(std::vector<Traveller> message) {
  for (std::size_t i = 0; i < message.size(); ++i) {
    const Pass pass = message[i].pass;
    queue_.push(pass, i == 0, std::move(message[i]));
  }
}

void ModelWorker::release(const Release& release) {
  require(released_.insert(release.sequence).second, "a sequence is released once");
  sequences_.erase(release.sequence);
  if (release.abandoned) tombstones_.insert(release.sequence);
}

int ModelWorker::used_blocks() const {
  int used = 0;
  for (const auto& [id, held] : sequences_) used += blocks_for(std::ssize(held.tokens));
  return used;
}

bool ModelWorker::can_start(const Pass& pass) const {
  const auto source = sequences_.find(source_of(pass));
  return pass.position <= (source == sequences_.end() ? 0 : std::ssize(source->second.tokens)) &&
         (pass.opens || source != sequences_.end());
}

ModelWorker::Output ModelWorker::run(const Excuses& excuses) {
  std::vector<Traveller> batch = held_.empty() ? queue_.pop() : std::exchange(held_, {});
  Output output;
  int tokens = 0;
  for (Traveller& traveller : batch) {
    const Pass& pass = traveller.pass;
    tokens += pass.count;
    if (!held_.empty()) {
      held_.push_back(std::move(traveller));
    } else if (tombstones_.contains(pass.sequence) || tombstones_.contains(pass.parent)) {
      require(excuses.given_up.contains(pass.sequence), "a parent outlives its fork's first pass");
    } else if (pass.guessed && !can_start(pass)) {
      continue;  // Had it not been void, its result would be missed.
    } else if (!can_start(pass)) {
      require(excuses.given_up.contains(pass.sequence), "a pass starts where its sequence's KV reaches");
    } else if (!run(traveller, excuses, output)) {
      require(excuses.release_under_way, "a stage is short of room only until a release lands");
      held_.push_back(std::move(traveller));
    }
  }
  require(tokens <= stage_.limits.tokens, "a run keeps to the stage's limit");
  return output;
}

void ModelWorker::open(const Pass& pass) {
  require(sequences_.contains(pass.sequence) == (pass.parent == 0 && pass.position > 0),
          "a sequence opens again only when it is taken over");
  Held& held = sequences_[pass.sequence];
  held.route = *pass.route;
  if (pass.parent == 0) return;
  require(sequences_.at(pass.parent).route == held.route, "a fork keeps its parent's route");
  held.tokens = sequences_.at(pass.parent).tokens;
}

// False, with nothing changed, if room is short.
bool ModelWorker::run(Traveller& traveller, const Excuses& excuses, Output& output) {
  const Pass& pass = traveller.pass;
  require(!released_.contains(pass.sequence), "no pass is in flight when its sequence is released");
  require(pass.count > pass.drafts && std::cmp_equal(pass.tokens.size(), pass.count),
          "a pass has its tokens");
  const int end = pass.position + pass.count;
  const bool is_new = !sequences_.contains(pass.sequence);
  const int has = is_new ? 0 : blocks_for(std::ssize(sequences_.at(pass.sequence).tokens));
  if (used_blocks() + blocks_for(end) - has > stage_.kv_blocks) return false;
  if (is_new && std::ssize(sequences_) == stage_.sequences) return false;
  if (needs_snapshots_ && pass.position > 0) {
    const Held& source = sequences_.at(source_of(pass));
    require(
        pass.position == std::ssize(source.tokens) || std::ranges::count(source.snapshots, pass.position) > 0,
        "a state is taken up only at its end or at a snapshot");
  }

  if (pass.opens) open(pass);
  Held& held = sequences_.at(pass.sequence);
  held.tokens.resize(pass.position);
  held.tokens.insert(held.tokens.end(), pass.tokens.begin(), pass.tokens.end());
  for (int kind = 0; kind < kSnapshotKinds; ++kind) {
    const int position = pass.snapshots[kind];
    require(position == 0 || (position >= pass.position && position < end),
            "a snapshot lies within its pass");
    if (position != 0 || held.snapshots[kind] > pass.position) held.snapshots[kind] = position;
  }

  std::vector<Token> context = held.tokens;
  const auto hop = std::ranges::find(held.route, stage_.id, &Hop::stage);
  require(hop != held.route.end() && hop->layer == traveller.layer && stage_.layers.contains(hop->layer),
          "a route runs every layer once");
  // A broken link may have swallowed the pass that took a sequence over, and left the old KV of the same
  // length.
  require(traveller.layer == 0 || traveller.upstream == hash_of(context) ||
              excuses.given_up.contains(pass.sequence),
          "all stages hold the same KV");

  if (hop + 1 == held.route.end()) {
    require(stage_.layers.end == model_layers_, "a route ends with the model");
    sample(pass, std::move(context), output);
  } else {
    output.onward[(hop + 1)->stage].push_back({pass, stage_.layers.end, hash_of(context)});
  }
  return true;
}

void ModelWorker::sample(const Pass& pass, std::vector<Token> context, Output& output) {
  std::pair<int, Token>& sampled = sequences_.at(pass.sequence).sampled;
  if (pass.guessed && sampled != std::pair(pass.position, pass.tokens[0])) return;
  PassDone& done = output.results.emplace_back(PassDone{pass.sequence, pass.position});
  if (!pass.samples) return;
  for (std::size_t length = context.size() - pass.drafts;; ++length) {
    done.tokens.push_back(next_token(std::span(context).first(length)));
    if (length == context.size() || done.tokens.back() != context[length]) break;
  }
  context.resize(context.size() - pass.drafts + done.tokens.size() - 1);
  sampled = {static_cast<int>(context.size()), done.tokens.back()};
  context.push_back(done.tokens.back());
  done.guesses = guess_after(std::move(context), pass.guesses);
  require(pass.run_ahead == 0 || pass.drafts == 0, "drafts do not run ahead");
  done.continues = pass.run_ahead > 0 && done.tokens.back() != kStopToken;
  if (!done.continues) return;
  Pass next = pass;
  next.position += pass.count;
  next.tokens = done.tokens;
  next.snapshots = {};
  --next.run_ahead;
  output.onward[sequences_.at(pass.sequence).route.front().stage].push_back({std::move(next)});
}

}  // namespace millrace::schedule
