#include "engine/block_table.h"

#include <algorithm>

#include "base/error.h"

namespace millrace::engine {

int BlockTable::free_blocks() const { return capacity_ - static_cast<int>(users_.size() - returned_.size()); }

const BlockTable::Sequence* BlockTable::find(SequenceId id) const {
  const auto found = sequences_.find(id);
  return found == sequences_.end() ? nullptr : &found->second;
}

bool BlockTable::starts_in_shared_block(const Sequence& sequence, int position) const {
  return position % kKvBlockTokens != 0 && users_[sequence.blocks[position / kKvBlockTokens]] > 1;
}

int BlockTable::blocks_needed(const Entry& entry) const {
  const Sequence* sequence = find(entry.sequence);
  int needed = blocks_for(entry.position + entry.tokens);
  if (sequence == nullptr) return needed;
  const int position = std::min(entry.position, sequence->length);
  const int kept = blocks_for(position);
  needed += (starts_in_shared_block(*sequence, position) ? 1 : 0) - kept;
  for (const int block : std::span(sequence->blocks).subspan(kept)) needed -= users_[block] == 1 ? 1 : 0;
  return std::max(needed, 0);
}

std::optional<BlockTable::Copy> BlockTable::write(const Entry& entry) {
  Sequence& sequence = sequences_[entry.sequence];
  keep_only(sequence, blocks_for(entry.position));
  std::optional<Copy> copy;
  if (starts_in_shared_block(sequence, entry.position)) {
    copy = Copy{sequence.blocks.back(), take()};
    --users_[copy->from];
    sequence.blocks.back() = copy->to;
  }
  sequence.layer = entry.layer;
  sequence.length = entry.position + entry.tokens;
  while (std::ssize(sequence.blocks) < blocks_for(sequence.length)) sequence.blocks.push_back(take());
  return copy;
}

void BlockTable::release(SequenceId id) {
  const auto found = sequences_.find(id);
  if (found == sequences_.end()) return;
  keep_only(found->second, 0);
  sequences_.erase(found);
}

void BlockTable::fork(SequenceId child, const Sequence& parent, int tokens) {
  Sequence sequence{
      tokens, parent.layer, {parent.blocks.begin(), parent.blocks.begin() + blocks_for(tokens)}};
  for (const int block : sequence.blocks) ++users_[block];
  sequences_.emplace(child, std::move(sequence));
}

int BlockTable::take() {
  MILLRACE_CHECK(free_blocks() > 0);
  if (returned_.empty()) {
    users_.push_back(1);
    return static_cast<int>(users_.size()) - 1;
  }
  const int block = returned_.back();
  returned_.pop_back();
  users_[block] = 1;
  return block;
}

void BlockTable::keep_only(Sequence& sequence, int blocks) {
  for (; std::ssize(sequence.blocks) > blocks; sequence.blocks.pop_back()) {
    if (--users_[sequence.blocks.back()] == 0) returned_.push_back(sequence.blocks.back());
  }
}

}  // namespace millrace::engine
