#include "engine/counting_engine.h"

#include <algorithm>
#include <cstring>
#include <unordered_set>

#include "base/error.h"

namespace millrace::engine {
namespace {

[[noreturn]] void refuse(const BatchEntry& entry, const std::string& cause) {
  throw InputError("sequence {} {}", entry.sequence, cause);
}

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

void CountingEngine::check_tokens(const BatchEntry& entry) const {
  if (entry.tokens < 1 || std::ssize(entry.token_ids) != entry.tokens)
    refuse(entry, std::format("has {} token ids for {} tokens", entry.token_ids.size(), entry.tokens));
  if (entry.position < 0 || entry.position > limits_.context - entry.tokens) {
    refuse(entry, std::format("has {} tokens at position {}, outside the context of {}", entry.tokens,
                              entry.position, limits_.context));
  }
  if (!layers().contains(entry.layer) || (entry.layer > 0 && row_values(entry.layer) == 0))
    refuse(entry, std::format("cannot enter layers [{}, {}] at layer {}", layers().begin, layers().end,
                              entry.layer));
  if (entry.logit_rows < 0 || entry.logit_rows > entry.tokens)
    refuse(entry, std::format("asks for {} rows of logits from {} tokens", entry.logit_rows, entry.tokens));
  if (std::ranges::any_of(entry.token_ids,
                          [&](Token token) { return token < 0 || token >= limits_.vocabulary; }))
    refuse(entry, std::format("has a token outside the vocabulary of {}", limits_.vocabulary));
}

void CountingEngine::check_contents(const BatchEntry& entry) const {
  check_tokens(entry);
  if (std::ssize(entry.activations) != std::int64_t{entry.tokens} * row_values(entry.layer)) {
    refuse(entry, std::format("has {} activations for {} tokens of width {}", entry.activations.size(),
                              entry.tokens, row_values(entry.layer)));
  }
  if (!all_finite(entry.activations)) refuse(entry, "has activations that are not finite");
  for (const int position : entry.snapshots) {
    if (position != 0 && (position < entry.position || position - entry.position >= entry.tokens))
      refuse(entry, std::format("asks for a snapshot at {}, outside its tokens", position));
  }
  for (const Segment& checkpoint : entry.checkpoints) {
    if (checkpoint.begin < 0 || checkpoint.end < std::max({1, checkpoint.begin, entry.position}) ||
        checkpoint.end - entry.position >= entry.tokens)
      refuse(entry, std::format("asks for a checkpoint at {}, outside its tokens", checkpoint.end));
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
  std::unordered_set<SequenceId> seen;
  std::int64_t blocks = 0;
  std::size_t slots = 0;
  for (const BatchEntry& entry : batch) {
    const int whole_blocks = entry.position / kKvBlockTokens;
    blocks += blocks_for(
        static_cast<int>(std::min<std::int64_t>(std::int64_t{entry.position} + entry.tokens, 1 << 30)));
    if (!seen.insert(entry.sequence).second) {
      blocks -= blocks_for(entry.position);
    } else if (const Sequence* known = find(entry.sequence)) {
      // Shared blocks that the sequence goes back over may stay with its relatives.
      blocks -= blocks_for(known->length) - std::max(0, known->shared.size() - whole_blocks);
    } else {
      blocks -= entry.parent != 0 ? whole_blocks : 0;
      ++slots;
    }
  }
  return blocks <= free_blocks() && slots <= free_slots_.size();
}

void CountingEngine::count_blocks(const Sequence& sequence, int sign) {
  used_blocks_ +=
      sign * (blocks_for(sequence.length) - sequence.shared.size()) + sequence.shared.count(sign).used;
}

const CountingEngine::Sequence& CountingEngine::count(const BatchEntry& entry) {
  const auto [place, is_new] = sequences_.try_emplace(entry.sequence);
  Sequence& sequence = place->second;
  if (is_new) sequence.slot = free_slots_.extract(free_slots_.begin()).value();
  const int whole_blocks = entry.position / kKvBlockTokens;
  if (entry.parent != 0 && whole_blocks > 0) {
    Sequence& parent = sequences_.at(entry.parent);
    count_blocks(parent, -1);
    sequence.shared = parent.shared.fork(whole_blocks);
    sequence.length = entry.position;
    count_blocks(parent, 1);
    count_blocks(sequence, 1);
  } else if (whole_blocks < sequence.shared.size()) {
    count_blocks(sequence, -1);
    sequence.shared.cut_to(whole_blocks);
    count_blocks(sequence, 1);
  }
  used_blocks_ += blocks_for(entry.position + entry.tokens) - blocks_for(sequence.length);
  sequence.length = entry.position + entry.tokens;
  sequence.layer = entry.layer;
  for (int kind = 0; kind < kSnapshotKinds; ++kind) {
    int& position = sequence.snapshots[kind];
    if (entry.snapshots[kind] != 0 || position > entry.position) position = entry.snapshots[kind];
  }
  return sequence;
}

const CountingEngine::Sequence& CountingEngine::holder_of(SequenceId id, const Segment& segment) const {
  const Sequence* sequence = find(id);
  if (sequence == nullptr || segment.begin < 0 || segment.end < std::max(1, segment.begin) ||
      segment.end > sequence->length)
    throw InputError("sequence {} has no tokens from {} to {}", id, segment.begin, segment.end);
  return *sequence;
}

void CountingEngine::copy_out(SequenceId id, const Segment& segment) {
  const Sequence& sequence = holder_of(id, segment);
  if (segment.is_checkpoint && limits_.needs_snapshots && segment.end < sequence.length) {
    const BatchEntry nothing{.sequence = id, .position = segment.end, .layer = sequence.layer};
    check_start(nothing);
    go_back(sequence, segment.end);
    count(nothing);
  }
  read(sequence, segment);
}

void CountingEngine::reserve(SequenceId id, int layer, std::span<const Token> tokens) {
  const BatchEntry entry{
      .sequence = id, .tokens = static_cast<int>(tokens.size()), .layer = layer, .token_ids = tokens};
  check_tokens(entry);
  if (find(id) != nullptr || !has_room({&entry, 1}))
    throw InputError("sequence {} exists already, or there is no room for it", id);
  take_cells(count(entry), tokens);
}

void CountingEngine::copy_in(SequenceId id, const Segment& segment, const SegmentBytes& bytes) {
  const Sequence& sequence = holder_of(id, segment);
  if (bytes.layers.empty() || bytes.first_layer < sequence.layer || bytes.range().end > layers().end ||
      (segment.is_checkpoint && segment.end != sequence.length))
    throw InputError("sequence {} has no place for a segment that ends at {}", id, segment.end);
  write(sequence, segment, bytes);
}

void CountingEngine::shrink(int kv_blocks, int sequences) {
  limits_.kv_blocks = std::min(limits_.kv_blocks, kv_blocks);
  for (; limits_.sequences > sequences && !free_slots_.empty(); --limits_.sequences)
    free_slots_.erase(std::prev(free_slots_.end()));
}

void CountingEngine::release(SequenceId sequence) {
  const auto gone = sequences_.extract(sequence);
  if (!gone) return;
  count_blocks(gone.mapped(), -1);
  free_slots_.insert(gone.mapped().slot);
}

}  // namespace millrace::engine
