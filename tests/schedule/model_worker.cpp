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

}  // namespace

Token next_token(std::span<const Token> tokens) {
  constexpr std::size_t kPeriod = 7;
  const std::uint64_t hash = hash_of(tokens);
  if (hash % 97 == 0) return kStopToken;
  if (hash % 9 != 0 && tokens.size() >= kPeriod) return tokens[tokens.size() - kPeriod];
  return static_cast<Token>(1 + (hash >> 32) % 500);
}

ModelWorker::ModelWorker(Stage stage, int model_layers, bool shares_blocks)
    : stage_(std::move(stage)),
      model_layers_(model_layers),
      shares_blocks_(shares_blocks),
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
  double used = 0;
  for (const auto& [id, held] : sequences_) {
    for (const auto& block : held.blocks) used += 1.0 / static_cast<double>(block.use_count());
  }
  return static_cast<int>(used + 1e-6);
}

bool ModelWorker::can_start(const Pass& pass) const {
  const auto source = sequences_.find(pass.opens ? pass.parent : pass.sequence);
  return pass.position <= (source == sequences_.end() ? 0 : source->second.length) &&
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
    } else if (!can_start(pass)) {
      require(excuses.given_up.contains(pass.sequence), "a pass starts where its sequence's KV reaches");
    } else if (!run(traveller, output)) {
      require(excuses.release_under_way, "a stage is short of blocks only until a release lands");
      held_.push_back(std::move(traveller));
    }
  }
  require(tokens <= stage_.limits.tokens, "a run keeps to the stage's limit");
  return output;
}

void ModelWorker::open(const Pass& pass) {
  require(!sequences_.contains(pass.sequence), "a sequence opens once");
  Held& held = sequences_[pass.sequence];
  held.route = *pass.route;
  if (pass.parent == 0) return;
  const Held& parent = sequences_.at(pass.parent);
  require(parent.route == held.route && pass.position % kKvBlockTokens == 0, "a fork takes whole blocks");
  for (int i = 0; i < pass.position / kKvBlockTokens; ++i) {
    held.blocks.push_back(shares_blocks_ ? parent.blocks[i] : std::make_shared<Block>(*parent.blocks[i]));
  }
}

// False, with nothing changed, if blocks are short.
bool ModelWorker::run(Traveller& traveller, Output& output) {
  const Pass& pass = traveller.pass;
  require(!released_.contains(pass.sequence), "no pass is in flight when its sequence is released");
  require(pass.count > pass.drafts && std::cmp_equal(pass.tokens.size(), pass.count),
          "a pass has its tokens");
  const int end = pass.position + pass.count;
  const int has = !pass.opens      ? static_cast<int>(sequences_.at(pass.sequence).blocks.size())
                  : shares_blocks_ ? pass.position / kKvBlockTokens
                                   : 0;
  const int needs = (end + kKvBlockTokens - 1) / kKvBlockTokens;
  if (needs > has && used_blocks() + needs - has > stage_.kv_blocks) return false;

  if (pass.opens) open(pass);
  Held& held = sequences_.at(pass.sequence);
  while (std::ssize(held.blocks) < needs) held.blocks.push_back(std::make_shared<Block>(kKvBlockTokens));
  for (int i = pass.position; i < end; ++i) {
    require(held.blocks[i / kKvBlockTokens].use_count() == 1, "a shared block is never written");
    (*held.blocks[i / kKvBlockTokens])[i % kKvBlockTokens] = pass.tokens[i - pass.position];
  }
  held.length = end;

  std::vector<Token> context;
  for (const auto& block : held.blocks) context.insert(context.end(), block->begin(), block->end());
  context.resize(end);
  const auto hop = std::ranges::find(held.route, stage_.id, &Hop::stage);
  require(hop != held.route.end() && hop->layer == traveller.layer && stage_.layers.contains(hop->layer),
          "a route runs every layer once");
  require(traveller.layer == 0 || traveller.upstream == hash_of(context), "all stages hold the same KV");

  if (hop + 1 == held.route.end()) {
    require(stage_.layers.end == model_layers_, "a route ends with the model");
    sample(pass, std::move(context), output);
  } else {
    output.onward[(hop + 1)->stage].push_back({pass, stage_.layers.end, hash_of(context)});
  }
  return true;
}

void ModelWorker::sample(const Pass& pass, std::vector<Token> context, Output& output) {
  PassDone& done = output.results.emplace_back(PassDone{pass.sequence, pass.position});
  if (!pass.samples) return;
  for (std::size_t length = context.size() - pass.drafts;; ++length) {
    done.tokens.push_back(next_token(std::span(context).first(length)));
    if (length == context.size() || done.tokens.back() != context[length]) break;
  }
  require(pass.run_ahead == 0 || pass.drafts == 0, "drafts do not run ahead");
  done.continues = pass.run_ahead > 0 && done.tokens.back() != kStopToken;
  if (!done.continues) return;
  Pass next = pass;
  next.position += pass.count;
  next.tokens = done.tokens;
  --next.run_ahead;
  output.onward[sequences_.at(pass.sequence).route.front().stage].push_back({std::move(next)});
}

}  // namespace millrace::schedule
