#include "llama/bands.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <tuple>

namespace millrace::llama {
namespace {

constexpr int kKeyStep = 256;  // CUDA's quick kernels need the number of keys to be a multiple of this.
// A prefill chunk's lanes have few tokens, so that few of their query-key pairs are hidden by the causal
// mask. Lanes are wide only where keys are copied for each lane and there are many keys.
constexpr int kLaneTokens = 32;
constexpr int kWideLaneTokens = 512;
constexpr int kManyKeys = 2048;
// Among other lanes, one needs this many keys to be read in place, since it is then a band of its own that
// seldom recurs.
constexpr int kLeastKeysInPlace = 8192;
constexpr double kLeastFill = 0.8;  // The least share of a band's keys that each of its lanes must use.

int round_up(int count, int step) { return (count + step - 1) / step * step; }

int regular_keys(int keys) {
  return round_up(keys,
                  std::max(kKeyStep, static_cast<int>(std::bit_floor(static_cast<unsigned>(keys))) / 16));
}

int regular_tokens(int tokens) {
  if (tokens <= 4) return tokens;
  return tokens <= kExactTokens ? kExactTokens : round_up(tokens, kLaneTokens);
}

std::optional<CellRange> place_for(const Lane& lane, const Visibility& visibility, Reach reach) {
  const bool is_alone = lane.tokens == std::ssize(visibility.tokens) && lane.tokens <= kExactTokens;
  if (!is_alone && (reach == Reach::kListed || lane.keys < kLeastKeysInPlace)) return std::nullopt;
  const Visibility::Token& oldest = visibility.tokens[lane.first];
  const auto [low, high] =
      std::ranges::minmax(std::span(oldest.cells + (oldest.begin - oldest.first), lane.keys));
  const CellRange place{low / kKeyStep * kKeyStep, high + 1};
  const bool is_dense = place.end - place.begin <= regular_keys(lane.keys) + lane.keys / 8;
  if (is_dense || (reach == Reach::kGathered && lane.keys > kMostGatheredKeys)) return place;
  return std::nullopt;
}

// Orders the lanes so that those that are hardest to fit into a band come first.
std::vector<int> widest_first(std::span<const Lane> lanes) {
  std::vector<int> order(lanes.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {},
                    [&](int i) { return std::tuple(-regular_tokens(lanes[i].tokens), -lanes[i].keys, i); });
  return order;
}

bool holds(const Band& band, const Lane& lane) {
  if (lane.tokens > band.tokens || lane.place.has_value() != band.first_cell.has_value()) return false;
  if (!lane.place) return lane.keys <= band.keys;
  return lane.place->begin >= *band.first_cell && lane.place->end <= *band.first_cell + band.keys;
}

bool is_in_order(const Band& band, std::span<const Lane> lanes) {
  return std::ranges::all_of(
      lanes, [&](const Lane& lane) { return lane.first == (&lane - lanes.data()) * band.tokens; });
}

}  // namespace

std::int64_t Bands::pairs() const {
  std::int64_t sum = 0;
  for (const Band& band : bands) sum += std::int64_t{band.lanes} * band.tokens * band.keys;
  return sum;
}

int extra_gathered_keys(int context) { return std::max(0, regular_keys(context) - kMostGatheredKeys); }

int regular_size(int count) {
  if (count <= kExactTokens) return count;
  return round_up(count,
                  std::clamp(static_cast<int>(std::bit_floor(static_cast<unsigned>(count - 1))) / 8, 4, 128));
}

std::vector<Lane> lanes_of(const Visibility& visibility, Reach reach) {
  const std::span<const Visibility::Token> tokens = visibility.tokens;
  std::vector<Lane> lanes;
  for (int first = 0; first < std::ssize(tokens); first += lanes.back().tokens) {
    const bool is_wide = reach != Reach::kListed && tokens[first].end - tokens[first].begin > kManyKeys;
    const int most = std::min<int>(is_wide ? kWideLaneTokens : kLaneTokens, std::ssize(tokens) - first);
    Lane lane{.first = first, .tokens = 1};
    while (lane.tokens < most && tokens[first + lane.tokens].cells == tokens[first].cells) ++lane.tokens;
    lane.keys = tokens[first + lane.tokens - 1].end - tokens[first].begin;
    lane.place = place_for(lane, visibility, reach);
    lanes.push_back(lane);
  }
  return lanes;
}

Bands bands_for(std::span<const Lane> lanes, int batch_tokens, int cells, Reach reach) {
  const auto most_lanes = [&](const Band& band) {
    if (band.first_cell) return 1;
    return reach == Reach::kListed ? batch_tokens : std::max(1, kMostGatheredKeys / band.keys);
  };
  std::vector<Band> bands;
  for (const int index : widest_first(lanes)) {
    const Lane& lane = lanes[index];
    Band own{1, regular_tokens(lane.tokens), regular_keys(lane.keys)};
    if (lane.place) {
      own.keys = std::min(cells, regular_keys(lane.place->end - lane.place->begin));
      own.first_cell = std::min(lane.place->begin, cells - own.keys);
    }
    Band* const last = bands.empty() ? nullptr : &bands.back();
    if (last != nullptr && holds(*last, lane) && own.tokens == last->tokens &&
        own.keys >= kLeastFill * last->keys && last->lanes < most_lanes(*last)) {
      ++last->lanes;
    } else {
      bands.push_back(own);
    }
  }
  for (Band& band : bands) band.lanes = std::min(regular_size(band.lanes), most_lanes(band));
  const bool in_order =
      bands.size() == 1 && bands[0].lanes * bands[0].tokens == batch_tokens && is_in_order(bands[0], lanes);
  return {std::move(bands), in_order};
}

std::optional<std::vector<LanePosition>> find_lane_positions(const Bands& bands,
                                                             std::span<const Lane> lanes) {
  const std::span<const Band> all = bands.bands;
  if (bands.in_order && !is_in_order(all[0], lanes)) return std::nullopt;
  std::vector<LanePosition> lane_positions(lanes.size());
  std::vector<int> taken(all.size());
  for (const int index : widest_first(lanes)) {
    const Band* best = nullptr;
    for (const Band& band : all) {
      if (taken[&band - all.data()] == band.lanes || !holds(band, lanes[index])) continue;
      if (best == nullptr || std::pair(band.tokens, band.keys) < std::pair(best->tokens, best->keys))
        best = &band;
    }
    if (best == nullptr) return std::nullopt;
    const auto band = static_cast<int>(best - all.data());
    lane_positions[index] = {band, bands.in_order ? index : taken[band]};
    ++taken[band];
  }
  return lane_positions;
}

}  // namespace millrace::llama
