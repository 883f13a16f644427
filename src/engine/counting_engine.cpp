#include "engine/counting_engine.h"

#include <algorithm>
#include <cstring>

#include "base/error.h"

namespace millrace::engine {
namespace {

int blocks_for(int tokens) { return (tokens + kKvBlockTokens - 1) / kKvBlockTokens; }

bool all_finite(std::span<const float> values) {
  // Adding 1 to an exponent of all ones carries into the sign bit. Integer work needs no branch and
  // vectorises.
  using Words = std::uint32_t __attribute__((vector_size(16)));
  Words carries{};
  const auto add = [&](std::size_t first, std::size_t count) {
    Words bits{};
    std::memcpy(&bits, &values[first], count * sizeof(float));
    carries |= (bits & 0x7f800000) + 0x00800000;
  };
  std::size_t i = 0;
  for (; i + 4 <= values.size(); i += 4) add(i, 4);
  if (i < values.size()) add(i, values.size() - i);
  return (carries[0] | carries[1] | carries[2] | carries[3]) >> 31 == 0;
}

}  // namespace

CountingEngine::CountingEngine(Limits limits) : limits_(std::move(limits)) {
  if (limits_.kv_blocks < 1)
    throw InputError("an engine needs at least 1 KV block, not {}", limits_.kv_blocks);
  if (limits_.sequences < 1 || limits_.sequences > kMaxStageSequences)
    throw InputError("an engine holds 1 to {} sequences, not {}", kMaxStageSequences, limits_.sequences);
  for (int slot = 0; slot < limits_.sequences; ++slot) free_slots_.insert(slot);
}

int CountingEngine::row_values(int layer) const {
  return layer < layers().begin || layer > layers().end ? 0 : limits_.row_values[layer - layers().begin];
}

const CountingEngine::Sequence* CountingEngine::find(SequenceId id) const {
  const auto found = sequences_.find(id);
  return found == sequences_.end() ? nullptr : &found->second;
}

void CountingEngine::check_contents(const BatchEntry& entry) const {
  const auto refuse = [&](const std::string& cause) {
    throw InputError("sequence {} {}", entry.sequence, cause);
  };
  if (entry.tokens < 1 || std::ssize(entry.token_ids) != entry.tokens)
    refuse(std::format("has {} token ids for {} tokens", entry.token_ids.size(), entry.tokens));
  if (entry.position < 0 || entry.position > limits_.context - entry.tokens) {
    refuse(std::format("has {} tokens at position {}, outside the context of {}", entry.tokens,
                       entry.position, limits_.context));
  }
  if (!layers().contains(entry.layer) || (entry.layer > 0 && row_values(entry.layer) == 0))
    refuse(
        std::format("cannot enter layers [{}, {}] at layer {}", layers().begin, layers().end, entry.layer));
  if (entry.logit_rows < 0 || entry.logit_rows > entry.tokens)
    refuse(std::format("asks for {} rows of logits from {} tokens", entry.logit_rows, entry.tokens));
  if (std::ranges::any_of(entry.token_ids,
                          [&](Token token) { return token < 0 || token >= limits_.vocabulary; }))
    refuse(std::format("has a token outside the vocabulary of {}", limits_.vocabulary));
  if (std::ssize(entry.activations) != std::int64_t{entry.tokens} * row_values(entry.layer)) {
    refuse(std::format("has {} activations for {} tokens of width {}", entry.activations.size(), entry.tokens,
                       row_values(entry.layer)));
  }
  if (!all_finite(entry.activations)) refuse("has activations that are not finite");
  for (const int position : entry.snapshots) {
    if (position != 0 && (position < entry.position || position - entry.position >= entry.tokens))
      refuse(std::format("asks for a snapshot at {}, outside its tokens", position));
  }
}

void CountingEngine::check_start(const BatchEntry& entry) const {
  const Sequence* own = find(entry.sequence);
  if (own != nullptr && entry.parent != 0)
    throw InputError("cannot fork into sequence {}: it exists", entry.sequence);
  if (entry.position == 0) return;
  const Sequence* source = own != nullptr ? own : entry.parent != 0 ? find(entry.parent) : nullptr;
  const int length = source != nullptr ? source->length : 0;
  if (entry.position > length || (entry.position < length && limits_.needs_snapshots &&
                                  std::ranges::count(source->snapshots, entry.position) == 0)) {
    throw InputError("sequence {} cannot go on at position {} of {} tokens", entry.sequence, entry.position,
                     length);
  }
  if (source->layer != entry.layer) {
    throw InputError("sequence {} began at layer {} and cannot go on at layer {}", entry.sequence,
                     source->layer, entry.layer);
  }
}

void CountingEngine::check(std::span<const BatchEntry> batch) const {
  std::unordered_map<SequenceId, const BatchEntry*> latest;
  std::int64_t tokens = 0;
  for (const BatchEntry& entry : batch) {
    check_contents(entry);
    const BatchEntry* earlier = std::exchange(latest[entry.sequence], &entry);
    if (earlier == nullptr) {
      check_start(entry);
    } else if (entry.position != earlier->position + earlier->tokens || entry.layer != earlier->layer ||
               entry.parent != 0) {
      throw InputError("sequence {} is in the batch twice, and the second entry does not follow on",
                       entry.sequence);
    }
    tokens += entry.tokens;
  }
  if (tokens > limits_.batch_tokens)
    throw InputError("a batch takes at most {} tokens", limits_.batch_tokens);
  if (!has_room(batch)) {
    throw InputError("the batch needs more than the {} KV blocks and {} sequences that are free",
                     free_blocks(), free_slots_.size());
  }
}

bool CountingEngine::has_room(std::span<const BatchEntry> batch) const {
  std::unordered_map<SequenceId, int> lengths;
  for (const BatchEntry& entry : batch)
    lengths[entry.sequence] =
        static_cast<int>(std::min<std::int64_t>(std::int64_t{entry.position} + entry.tokens, 1 << 30));
  std::int64_t blocks = 0;
  std::size_t slots = 0;
  for (const auto& [id, length] : lengths) {
    const Sequence* known = find(id);
    blocks += blocks_for(length) - (known != nullptr ? blocks_for(known->length) : 0);
    slots += known == nullptr ? 1 : 0;
  }
  return blocks <= free_blocks() && slots <= free_slots_.size();
}

const CountingEngine::Sequence& CountingEngine::count(const BatchEntry& entry) {
  const auto [place, is_new] = sequences_.try_emplace(entry.sequence);
  Sequence& sequence = place->second;
  if (is_new) sequence.slot = free_slots_.extract(free_slots_.begin()).value();
  used_blocks_ += blocks_for(entry.position + entry.tokens) - blocks_for(sequence.length);
  sequence.length = entry.position + entry.tokens;
  sequence.layer = entry.layer;
  for (int kind = 0; kind < kSnapshotKinds; ++kind) {
    int& position = sequence.snapshots[kind];
    if (entry.snapshots[kind] != 0 || position > entry.position) position = entry.snapshots[kind];
  }
  return sequence;
}

void CountingEngine::shrink(int kv_blocks, int sequences) {
  limits_.kv_blocks = std::min(limits_.kv_blocks, kv_blocks);
  for (; limits_.sequences > sequences && !free_slots_.empty(); --limits_.sequences)
    free_slots_.erase(std::prev(free_slots_.end()));
}

void CountingEngine::release(SequenceId sequence) {
  const auto gone = sequences_.extract(sequence);
  if (!gone) return;
  used_blocks_ -= blocks_for(gone.mapped().length);
  free_slots_.insert(gone.mapped().slot);
}

}  // namespace millrace::engine
