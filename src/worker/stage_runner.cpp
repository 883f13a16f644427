#include "worker/stage_runner.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/log.h"
#include "sample/sampler.h"
#include "wire/activations.h"
#include "wire/segments.h"

namespace millrace::worker {
namespace {

constexpr std::size_t kMaxTombstones = 1 << 14;

std::vector<float> unpack_rows(const wire::BatchT& batch) {
  if (batch.activations.empty()) return {};
  if (batch.activation_width < 1) throw Error("a batch's activations have no width");
  std::vector<float> rows =
      wire::unpack_activations(batch.activations, batch.activation_width, batch.activation_bits);
  if (rows.size() != batch.tokens.size() * batch.activation_width)
    throw Error("a batch's activations do not match its tokens");
  return rows;
}

}  // namespace

sample::Params sampling_of(const wire::OpeningT& opening) {
  sample::Params params{.temperature = opening.temperature,
                        .top_p = opening.top_p,
                        .top_k = opening.top_k,
                        .min_p = opening.min_p,
                        .presence_penalty = opening.presence_penalty,
                        .frequency_penalty = opening.frequency_penalty,
                        .repetition_penalty = opening.repetition_penalty,
                        .seed = opening.seed,
                        .logprobs = opening.logprobs};
  for (const wire::Weighted& bias : opening.logit_bias)
    params.logit_bias.push_back({bias.token(), bias.value()});
  return params;
}

StageRunner::StageRunner(StageId id, Loaded loaded, Clock now_s)
    : id_(id),
      loaded_(std::move(loaded)),
      now_s_(std::move(now_s)),
      queue_({loaded_.max_batch_tokens, loaded_.max_batch_tokens}) {}

void StageRunner::receive(wire::BatchT batch) {
  const std::size_t total = batch.tokens.size();
  const auto rows = std::make_shared<const std::vector<float>>(unpack_rows(batch));
  const std::size_t width = rows->size() / std::max<std::size_t>(total, 1);
  const double now_s = now_s_();
  std::size_t row = 0;
  bool starts_piece = true;
  for (auto& pass : batch.passes) {
    const std::size_t count = pass->count;
    if (pass->count < 1 || count > total - row || pass->drafts.size() >= count || pass->position < 0 ||
        pass->position > 1 << 30 || pass->snapshots.size() > kSnapshotKinds) {
      throw Error("a pass of {} tokens at position {} does not match its batch", pass->count, pass->position);
    }
    Item item{.tokens = {&batch.tokens[row], &batch.tokens[row] + count},
              .message_rows = rows,
              .activations = std::span(*rows).subspan(row * width, count * width)};
    row += count;

    if (pass->opening) open(*pass);
    const auto sequence = sequences_.find(pass->sequence);
    // The pass is dropped if its sequence was abandoned while it was on its way, or if the pass before it was
    // lost, in which case the sequence is about to be abandoned.
    if (sequence == sequences_.end() || pass->position > sequence->second.received) continue;
    sequence->second.received = pass->position + pass->count;
    item.era = sequence->second.era += pass->guessed ? 0 : 1;
    if (const auto left_s = std::exchange(sequence->second.left_s, {}))
      sequence->second.away_s = now_s - *left_s;
    const schedule::Pass shape{.batch_tokens = pass->batch_tokens,
                               .count = pass->count,
                               .drafts = static_cast<int>(pass->drafts.size())};
    item.pass = std::move(pass);
    item.is_awaited = !sequence->second.is_batch;
    awaited_in_queue_ += item.is_awaited ? 1 : 0;
    queue_.push(shape, std::exchange(starts_piece, false), std::move(item));
  }
}

void StageRunner::open(const wire::PassT& pass) {
  const wire::OpeningT& opening = *pass.opening;
  if (tombstones_.contains(pass.sequence) || (opening.parent != 0 && !sequences_.contains(opening.parent)))
    return;
  const auto hop = std::ranges::find(opening.route, id_, &wire::Hop::stage);
  if (hop == opening.route.end() || (hop + 1 == opening.route.end()) != is_last()) {
    throw Error("a sequence's route does not match this stage");
  }
  Sequence& sequence = sequences_[pass.sequence];
  const bool is_distrusted = (opening.parent != 0 ? sequences_.at(opening.parent) : sequence).is_distrusted;
  sequence = {.request = opening.request,
              .entry_layer = hop->entry_layer(),
              .first = opening.route[0].stage(),
              .received = pass.position,
              .era = sequence.era,
              .is_batch = opening.is_batch,
              .is_distrusted = is_distrusted};
  if (!is_last()) {
    sequence.next = hop[1].stage();
    return;
  }
  sequence.sampling = sampling_of(opening);
  sequence.stop_tokens = opening.stop_tokens;
  sequence.history = opening.history;
  sequence.prompt_tokens = opening.prompt_tokens;
  sequence.scores_prompt = opening.scores_prompt && std::ssize(opening.history) >= opening.prompt_tokens;
}

void StageRunner::release(engine::SequenceId sequence, bool abandoned) {
  const auto runs_it = [&](const Started& started) {
    return std::ranges::count(started.entries, sequence, &engine::BatchEntry::sequence) > 0;
  };
  if (std::ranges::any_of(started_, runs_it)) loaded_.engine->finish();
  try {
    saves_.copy_all_of(sequence);
  } catch (const Error& error) {
    log::debug("a released sequence is not saved: {}", error.what());
    distrust_sequences();
  }
  loaded_.engine->release(sequence);
  sequences_.erase(sequence);
  if (!abandoned || !tombstones_.insert(sequence).second) return;
  tombstone_order_.push_back(sequence);
  if (tombstone_order_.size() > kMaxTombstones) {
    tombstones_.erase(tombstone_order_.front());
    tombstone_order_.pop_front();
  }
}

void StageRunner::shrink(int kv_blocks, int sequences) {
  loaded_.engine->shrink(kv_blocks, sequences);
  loaded_.kv_blocks = kv_blocks;
}

void StageRunner::receive(const wire::SaveT& save) {
  if (sequences_.contains(save.sequence) && !sequences_.at(save.sequence).is_distrusted) {
    for (const wire::SegmentSpan& segment : save.segments)
      saves_.add(save.sequence, wire::segment_in(segment));
  }
  saves_.add_receipt(save.sequence);
}

Saves StageRunner::save(int tokens) {
  saves_.copy(tokens);
  if (!is_running()) loaded_.engine->finish();
  return saves_.take();
}

void StageRunner::distrust_sequences() {
  for (auto& [id, sequence] : sequences_) sequence.is_distrusted = true;
  saves_.drop_segments();
}

void StageRunner::reserve(engine::SequenceId sequence, int layer, std::span<const Token> tokens) {
  if (sequences_.contains(sequence)) throw InputError("sequence {} exists already", sequence);
  sequences_[sequence];
  loaded_.engine->reserve(sequence, layer, tokens);
}

void StageRunner::copy_in(engine::SequenceId sequence, const Segment& segment,
                          const SegmentBytes& bytes) const {
  loaded_.engine->copy_in(sequence, segment, bytes);
}

// If the pass that took a sequence over was lost, the sequence still holds an earlier request's tokens, which
// must not be saved under this request's names.
void StageRunner::sort_saves(Item& item) const {
  const Sequence& sequence = sequences_.at(item.pass->sequence);
  item.checkpoints.clear();
  item.saves.clear();
  if (sequence.is_distrusted || sequence.request != item.pass->saved_request) return;
  for (const Segment& segment : wire::segments_in(item.pass->saves))
    (segment.is_checkpoint && loaded_.needs_snapshots ? item.checkpoints : item.saves).push_back(segment);
}

// Drops from the next run the passes of released sequences, and the passes that start with a draft token
// which is known to be wrong. Nothing waits for their results.
void StageRunner::drop_void_passes() {
  std::unordered_set<engine::SequenceId> running;
  std::vector<Item> kept;
  for (Item& item : next_run_) {
    const wire::PassT& pass = *item.pass;
    const auto sequence = sequences_.find(pass.sequence);
    if (sequence == sequences_.end() || (pass.guessed && item.era != sequence->second.era)) continue;
    if (pass.guessed && is_last() && !running.contains(pass.sequence) &&
        sequence->second.sampled != std::pair(pass.position, item.tokens[0]))
      continue;
    if (is_last()) running.insert(pass.sequence);
    kept.push_back(std::move(item));
  }
  next_run_ = std::move(kept);
}

bool StageRunner::is_awaited() const {
  const auto has_awaited = [](const std::vector<Item>& items) {
    return std::ranges::any_of(items, &Item::is_awaited);
  };
  return awaited_in_queue_ > 0 || has_awaited(next_run_) ||
         std::ranges::any_of(started_, has_awaited, &Started::items);
}

std::optional<Run> StageRunner::run(const std::map<StageId, int>& activation_bits) try {
  if (started_.empty()) start_next(activation_bits);
  if (started_.empty()) return std::nullopt;
  if (started_.size() == 1 && !started_.front().has_ended && loaded_.engine->works_ahead())
    start_next(activation_bits);
  if (!started_.front().has_ended) loaded_.engine->finish();
  Run run = std::move(started_.front().run);
  started_.pop_front();
  return run;
} catch (const Error&) {
  abandon_runs();
  throw;
}

// Drops the started runs, after letting the engine finish, since its pending work refers to them.
void StageRunner::abandon_runs() {
  try {
    loaded_.engine->finish();
  } catch (const Error& error) {
    log::debug("a run that was no longer wanted failed: {}", error.what());
  }
  started_.clear();
}

void StageRunner::start_next(const std::map<StageId, int>& activation_bits) {
  const auto is_guessed = [](const Item& item) { return item.pass->guessed; };
  do {
    if (next_run_.empty()) {
      if (queue_.empty()) return;
      next_run_ = queue_.pop();
      awaited_in_queue_ -= std::ranges::count_if(next_run_, &Item::is_awaited);
    }
    // The last stage cannot tell whether a pass's leading draft token is right until the run before it has
    // ended.
    if (is_running() && is_last() && std::ranges::any_of(next_run_, is_guessed)) return;
    drop_void_passes();
  } while (next_run_.empty());

  std::vector<engine::BatchEntry> entries;
  entries.reserve(next_run_.size());
  for (Item& item : next_run_) {
    const wire::PassT& pass = *item.pass;
    sort_saves(item);
    entries.push_back({.sequence = pass.sequence,
                       .position = pass.position,
                       .tokens = pass.count,
                       .layer = sequences_.at(pass.sequence).entry_layer,
                       .token_ids = item.tokens,
                       .activations = item.activations,
                       .logit_rows = logit_rows(pass),
                       .parent = pass.opening ? pass.opening->parent : 0,
                       .temperature = sequences_.at(pass.sequence).sampling.temperature,
                       .checkpoints = item.checkpoints});
    std::ranges::copy(pass.snapshots, entries.back().snapshots.begin());
  }
  if (!loaded_.engine->has_room(entries)) return;

  Started& started = started_.emplace_back(std::exchange(next_run_, {}), std::move(entries));
  started.run.expected_s = loaded_.expected_s(started.entries);
  for (const Item& item : started.items) saves_.expect(item.checkpoints.size());
  loaded_.engine->start(
      started.entries,
      [this, &started](std::size_t entry, int row, const Logits& logits) {
        sample_row(started.items[entry], row, logits, started.run);
      },
      [this, &started, activation_bits](const engine::Engine::Outputs& outputs) {
        conclude(started, outputs, activation_bits);
      });
}

void StageRunner::conclude(Started& started, const engine::Engine::Outputs& outputs,
                           const std::map<StageId, int>& activation_bits) {
  auto& [items, entries, run, has_ended] = started;
  has_ended = true;
  run.results.stage = id_;
  const double guess_s = is_last() ? guess(items, entries) : 0;
  if (loaded_.group) run.waited_s = loaded_.group->take_waited_s();

  const double now_s = now_s_();
  for (std::size_t i = 0; i < items.size(); ++i) {
    Sequence& sequence = sequences_.at(entries[i].sequence);
    run.tokens += entries[i].tokens;
    run.entered_tokens += entries[i].layer == 0 ? entries[i].tokens : 0;
    sequence.left_s = now_s;
    if (sequence.is_distrusted) {
      items[i].pass->saves.clear();  // The next stages' KV is computed from this one's.
    } else {
      for (const Segment& segment : items[i].saves) saves_.add(entries[i].sequence, segment);
    }
    if (sequence.away_s) run.away_s = std::min(*sequence.away_s, run.away_s.value_or(*sequence.away_s));
    if (is_last()) {
      report(items[i], guess_s, run);
      continue;
    }
    wire::BatchT& batch = run.batches[sequence.next];
    const auto bits = activation_bits.find(sequence.next);
    batch.stage = sequence.next;
    batch.activation_bits = bits == activation_bits.end() ? 32 : bits->second;
    batch.tokens.insert(batch.tokens.end(), items[i].tokens.begin(), items[i].tokens.end());
    batch.activation_width = loaded_.engine->row_values(loaded_.engine->layers().end);
    wire::pack_activations(outputs[i], batch.activation_width, batch.activation_bits, batch.activations);
    batch.passes.push_back(std::move(items[i].pass));
  }
}

int StageRunner::logit_rows(const wire::PassT& pass) const {
  const Sequence& sequence = sequences_.at(pass.sequence);
  if (sequence.scores_prompt && pass.position + 1 < sequence.prompt_tokens) return pass.count;
  return pass.samples ? 1 + static_cast<int>(pass.drafts.size()) : 0;
}

void StageRunner::sample_row(Item& item, int row, const Logits& logits, Run& run) {
  const wire::PassT& pass = *item.pass;
  Sequence& sequence = sequences_.at(pass.sequence);
  if (const int next = pass.position + row + 1; sequence.scores_prompt && next < sequence.prompt_tokens)
    return item.prompt_scores.push_back(
        sample::score(logits.whole(), sequence.history[next], sequence.sampling.logprobs));
  row -= static_cast<int>(item.prompt_scores.size());
  // A row counts only if every draft before it turned out to be the token sampled.
  if (std::cmp_not_equal(item.choices.size(), row)) return;
  if (row > 0 && item.choices.back().token != pass.drafts[row - 1]) return;
  if (row == 0 && pass.guessed && sequence.sampled != std::pair(pass.position, item.tokens[0])) return;
  const int position = pass.position + pass.count - static_cast<int>(pass.drafts.size()) + row;
  try {
    item.choices.push_back(sample::choose(
        logits, sequence.sampling, {position, sequence.history, sequence.prompt_tokens, pass.allowed}));
    sequence.sampled = {position, item.choices.back().token};
    if (sample::needs_history(sequence.sampling)) sequence.history.push_back(item.choices.back().token);
  } catch (const Error& error) {
    item.failed = true;
    run.failures.push_back({.stage = id_, .request = sequence.request, .error = error.what()});
  }
}

double StageRunner::guess(std::span<Item> items, std::span<const engine::BatchEntry> entries) {
  std::vector<engine::Acceptance> acceptances;
  acceptances.reserve(items.size());
  for (const Item& item : items) {
    const wire::PassT& pass = *item.pass;
    // The MTP layer needs the token after each row, which a prefill chunk lacks for its last row. The chunk's
    // last token stands in, since one wrong row does the drafts little harm.
    acceptances.push_back(
        item.choices.empty()
            ? engine::Acceptance{pass.count, item.tokens.back()}
            : engine::Acceptance{static_cast<int>(pass.count - pass.drafts.size() + item.choices.size() - 1),
                                 item.choices.back().token, std::max(pass.guesses, 0)});
  }
  const double start_s = now_s_();
  int guesses = 0;
  loaded_.engine->guess(entries, acceptances, [&](std::size_t entry, const Logits& logits) {
    Item& item = items[entry];
    const int position =
        item.pass->position + acceptances[entry].kept + static_cast<int>(item.guesses.size()) + 1;
    sample::Choice choice{.logprob = -INFINITY};
    try {
      choice = sample::guess(logits, sequences_.at(item.pass->sequence).sampling, position);
    } catch (const InputError& error) {
      // Token 0 is proposed instead, since a wrong draft token costs only time.
      log::debug("the MTP layer has no guess: {}", error.what());
    }
    item.guesses.emplace_back(choice.token, std::exp(choice.logprob));
    ++guesses;
    return choice.token;
  });
  return (now_s_() - start_s) / std::max(guesses, 1);
}

void StageRunner::report(const Item& item, double guess_s, Run& run) {
  const wire::PassT& pass = *item.pass;
  if (pass.guessed && item.choices.empty() && !item.failed) return;
  const Sequence& sequence = sequences_.at(pass.sequence);
  wire::ResultT& result = *run.results.results.emplace_back(std::make_unique<wire::ResultT>());
  result.sequence = pass.sequence;
  result.position = pass.position;
  result.request = sequence.request;
  result.guesses = item.guesses;
  if (!item.guesses.empty()) result.guess_s = static_cast<float>(guess_s);
  const auto append = [](const sample::Choice& choice, std::vector<wire::Weighted>& logprobs) {
    logprobs.emplace_back(choice.token, choice.logprob);
    for (const auto& [token, logprob] : choice.alternatives) logprobs.emplace_back(token, logprob);
  };
  for (const sample::Choice& choice : item.prompt_scores) append(choice, result.prompt_logprobs);
  for (const sample::Choice& choice : item.choices) {
    result.tokens.push_back(choice.token);
    if (sequence.sampling.logprobs >= 0) append(choice, result.logprobs);
  }
  // The coordinator cancels a failed request before it reads this result, but the scheduler must still hear
  // that the pass has ended. So the result gets a placeholder token.
  if (item.failed && result.tokens.empty()) result.tokens.push_back(0);

  result.continues = pass.run_ahead > 0 && !item.failed && result.tokens.size() == 1 &&
                     std::ranges::count(sequence.stop_tokens, result.tokens[0]) == 0;
  if (!result.continues) return;
  wire::BatchT& batch = run.batches[sequence.first];
  batch.stage = sequence.first;
  batch.tokens.push_back(result.tokens[0]);
  wire::PassT& step = *batch.passes.emplace_back(std::make_unique<wire::PassT>());
  step.sequence = pass.sequence;
  step.position = pass.position + pass.count;
  step.count = 1;
  step.batch_tokens = pass.batch_tokens;
  step.samples = true;
  step.run_ahead = pass.run_ahead - 1;
}

Loaded StageRunner::retire() && {
  abandon_runs();
  saves_.drop_segments();
  for (const auto& [id, sequence] : sequences_) loaded_.engine->release(id);
  return std::move(loaded_);
}

}  // namespace millrace::worker
