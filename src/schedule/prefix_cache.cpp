#include "schedule/prefix_cache.h"

#include <algorithm>
#include <ranges>

#include "base/random.h"

namespace millrace::schedule {
namespace {

constexpr int kMaxMatches = 4;

std::uint64_t seed_of(const std::string& group) { return std::hash<std::string>()(group); }

std::uint64_t chain(std::uint64_t hash, std::span<const Token> block) {
  for (const Token token : block) hash = mix(hash + static_cast<std::uint32_t>(token) + 1);
  return hash;
}

}  // namespace

void PrefixCache::add(SequenceId sequence, const std::string& group, std::span<const Token> tokens) {
  if (tokens.size() < kKvBlockTokens) return;
  CachedPrefix& entry = entries_[sequence];
  entry.group = group;
  if (tokens.size() > entry.tokens.size())
    entry.tokens.insert(entry.tokens.end(), tokens.begin() + std::ssize(entry.tokens), tokens.end());
  while ((entry.hashes.size() + 1) * kKvBlockTokens <= tokens.size()) {
    const auto block = tokens.subspan(entry.hashes.size() * kKvBlockTokens, kKvBlockTokens);
    entry.hashes.push_back(chain(entry.hashes.empty() ? seed_of(group) : entry.hashes.back(), block));
    index_.emplace(entry.hashes.back(), sequence);
  }
}

void PrefixCache::remove(SequenceId sequence) {
  const auto found = entries_.find(sequence);
  if (found == entries_.end()) return;
  for (const std::uint64_t hash : found->second.hashes) index_.erase({hash, sequence});
  entries_.erase(found);
}

std::vector<PrefixCache::Match> PrefixCache::find(const std::string& group,
                                                  std::span<const Token> tokens) const {
  std::uint64_t hash = seed_of(group);
  std::size_t length = 0;
  for (; length + kKvBlockTokens <= tokens.size(); length += kKvBlockTokens) {
    const std::uint64_t longer = chain(hash, tokens.subspan(length, kKvBlockTokens));
    const auto found = index_.lower_bound({longer, 0});
    if (found == index_.end() || found->first != longer) break;
    hash = longer;
  }
  std::vector<Match> matches;
  auto it = std::make_reverse_iterator(index_.upper_bound({hash, std::numeric_limits<SequenceId>::max()}));
  for (int i = 0; length > 0 && i < kMaxMatches && it != index_.rend() && it->first == hash; ++i, ++it) {
    // Clients choose the tokens, so an equal hash is not trusted.
    const std::vector<Token>& known = entries_.at(it->second).tokens;
    if (entries_.at(it->second).group == group && known.size() >= length &&
        std::ranges::equal(tokens.first(length), std::span(known).first(length))) {
      matches.push_back({it->second, static_cast<int>(length)});
    }
  }
  return matches;
}

void PrefixCache::add_fork_point(SequenceId sequence, int tokens) {
  const auto found = entries_.find(sequence);
  if (found != entries_.end() && tokens >= kKvBlockTokens && tokens <= std::ssize(found->second.tokens))
    found->second.fork_points.insert(tokens);
}

std::vector<PrefixCache::Match> PrefixCache::find_fork_points(const std::string& group,
                                                              std::span<const Token> tokens) const {
  std::vector<std::uint64_t> hashes;
  for (auto rest = tokens; rest.size() >= kKvBlockTokens; rest = rest.subspan(kKvBlockTokens))
    hashes.push_back(chain(hashes.empty() ? seed_of(group) : hashes.back(), rest.first(kKvBlockTokens)));
  std::vector<Match> matches;
  for (const auto& [sequence, entry] : std::views::reverse(entries_)) {
    for (const int length : entry.fork_points) {
      const int block = length / kKvBlockTokens - 1;
      if (length <= std::ssize(tokens) && hashes[block] == entry.hashes[block] && entry.group == group)
        matches.push_back({sequence, length});
    }
  }
  std::ranges::stable_sort(matches, std::greater{}, &Match::tokens);
  int kept = 0;
  std::erase_if(matches, [&](const Match& match) {
    const auto known = std::span(entries_.at(match.sequence).tokens).first(match.tokens);
    const bool keeps = kept < kMaxMatches && std::ranges::equal(tokens.first(match.tokens), known);
    kept += keeps ? 1 : 0;
    return !keeps;
  });
  return matches;
}

}  // namespace millrace::schedule
