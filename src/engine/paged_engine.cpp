#include "engine/paged_engine.h"

#include <algorithm>
#include <cstring>

#include "base/error.h"

namespace millrace::engine {
namespace {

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

PagedEngine::PagedEngine(const Limits& limits) : limits_(limits), table_(limits.kv_blocks) {
  if (limits.kv_blocks < 1) throw InputError("an engine needs at least 1 KV block, not {}", limits.kv_blocks);
}

void PagedEngine::check_extent(const Entry& entry) const {
  if (entry.tokens < 1 || entry.tokens > limits_.batch_tokens) {
    throw InputError("sequence {}: an entry takes 1 to {} tokens, not {}", entry.sequence,
                     limits_.batch_tokens, entry.tokens);
  }
  if (entry.position < 0 || entry.position > limits_.context - entry.tokens) {
    throw InputError("sequence {}: {} tokens at position {} lie outside the model's context of {}",
                     entry.sequence, entry.tokens, entry.position, limits_.context);
  }
}

void PagedEngine::check_contents(const Entry& entry) const {
  check_extent(entry);
  if (!limits_.layers.contains(entry.layer)) {
    throw InputError("sequence {} enters at layer {}, but this engine holds [{}, {}]", entry.sequence,
                     entry.layer, limits_.layers.begin, limits_.layers.end);
  }
  if (entry.logit_rows < 0 || entry.logit_rows > entry.tokens) {
    throw InputError("sequence {} asks for {} rows of logits from {} tokens", entry.sequence,
                     entry.logit_rows, entry.tokens);
  }
  if (entry.layer == 0) {
    if (std::ssize(entry.token_ids) != entry.tokens) {
      throw InputError("sequence {} has {} token ids for {} tokens", entry.sequence, entry.token_ids.size(),
                       entry.tokens);
    }
    for (const Token token : entry.token_ids) {
      if (token < 0 || token >= limits_.vocabulary) {
        throw InputError("sequence {} has a token outside the vocabulary of {}", entry.sequence,
                         limits_.vocabulary);
      }
    }
  } else if (std::ssize(entry.activations) != std::int64_t{entry.tokens} * limits_.width) {
    throw InputError("sequence {} has {} activations for {} tokens of width {}", entry.sequence,
                     entry.activations.size(), entry.tokens, limits_.width);
  } else if (!all_finite(entry.activations)) {
    throw InputError("sequence {} has activations that are not finite", entry.sequence);
  }
}

void PagedEngine::check(const Entry& entry) const {
  check_contents(entry);
  if (entry.position == 0) return;
  if (entry.position > length(entry.sequence)) {
    throw InputError("sequence {} has {} tokens, so it cannot go on at position {}", entry.sequence,
                     length(entry.sequence), entry.position);
  }
  if (const int layer = table_.find(entry.sequence)->layer; layer != entry.layer) {
    throw InputError("sequence {} began at layer {} and cannot go on at layer {}", entry.sequence, layer,
                     entry.layer);
  }
}

int PagedEngine::blocks_needed(const Entry& entry) const {
  check_extent(entry);
  return table_.blocks_needed(entry);
}

int PagedEngine::length(SequenceId sequence) const {
  const BlockTable::Sequence* found = table_.find(sequence);
  return found == nullptr ? 0 : found->length;
}

void PagedEngine::fork(SequenceId child, SequenceId parent, int tokens) {
  if (table_.find(child) != nullptr) throw InputError("cannot fork into sequence {}: it exists", child);
  if (tokens < 0 || tokens > length(parent)) {
    throw InputError("cannot fork {} tokens from sequence {}, which has {}", tokens, parent, length(parent));
  }
  if (tokens > 0) table_.fork(child, *table_.find(parent), tokens);
}

std::vector<BlockTable::Copy> PagedEngine::admit(std::span<const Entry> batch) {
  std::vector<Entry> joined;  // One for each sequence.
  std::unordered_map<SequenceId, std::size_t> places;
  int tokens = 0;
  for (const Entry& entry : batch) {
    const auto [place, first] = places.emplace(entry.sequence, joined.size());
    if (first) {
      check(entry);
      joined.push_back(entry);
    } else {
      check_contents(entry);
      Entry& earlier = joined[place->second];
      if (entry.position != earlier.position + earlier.tokens || entry.layer != earlier.layer) {
        throw InputError("sequence {} is in the batch twice, and the second entry does not follow on",
                         entry.sequence);
      }
      earlier.tokens += entry.tokens;
    }
    tokens += entry.tokens;
    if (tokens > limits_.batch_tokens)
      throw InputError("a batch takes at most {} tokens", limits_.batch_tokens);
  }
  int needed = 0;
  for (const Entry& entry : joined) needed += table_.blocks_needed(entry);
  if (needed > free_blocks())
    throw InputError("the batch needs {} KV blocks and {} are free", needed, free_blocks());

  std::vector<BlockTable::Copy> copies;
  for (const Entry& entry : joined) {
    if (const auto copy = table_.write(entry)) copies.push_back(*copy);
  }
  return copies;
}

std::span<const std::int32_t> PagedEngine::blocks_of(SequenceId sequence) const {
  return table_.find(sequence)->blocks;
}

}  // namespace millrace::engine
