#include "schedule/catalog.h"

#include <algorithm>

namespace millrace::schedule {

void Catalog::add(SegmentName name, Holding holding) {
  remove(name, holding.holder, holding.layers);
  holdings_[name].push_back(holding);
  coming_[holding.holder] += holding.is_coming ? 1 : 0;
}

void Catalog::remove(SegmentName name, HolderId holder, LayerRange layers) {
  const auto entry = holdings_.find(name);
  if (entry == holdings_.end()) return;
  const auto found = std::ranges::find_if(entry->second, [&](const Holding& holding) {
    return holding.holder == holder && holding.layers == layers;
  });
  if (found == entry->second.end()) return;
  coming_[holder] -= found->is_coming ? 1 : 0;
  entry->second.erase(found);
  if (entry->second.empty()) holdings_.erase(entry);
}

void Catalog::forget(HolderId holder) {
  for (auto& [name, holdings] : holdings_)
    std::erase_if(holdings, [&](const Holding& holding) { return holding.holder == holder; });
  std::erase_if(holdings_, [](const auto& entry) { return entry.second.empty(); });
  absent_.erase(holder);
  coming_.erase(holder);
}

void Catalog::set_absent(HolderId holder, bool is_absent) {
  if (is_absent) {
    absent_.insert(holder);
  } else {
    absent_.erase(holder);
  }
}

std::span<const Holding> Catalog::holdings(SegmentName name) const {
  const auto entry = holdings_.find(name);
  return entry == holdings_.end() ? std::span<const Holding>() : entry->second;
}

std::vector<LayerRange> Catalog::gaps(SegmentName name, LayerRange layers,
                                      const std::function<bool(const Holding&)>& counts) const {
  std::vector<LayerRange> gaps;
  const std::span<const Holding> all = holdings(name);
  for (int layer = layers.begin; layer < layers.end;) {
    int covered_to = layer;
    int next_held = layers.end;
    for (const Holding& holding : all) {
      if (!counts(holding)) continue;
      if (holding.layers.contains(layer)) covered_to = std::max(covered_to, holding.layers.end);
      if (holding.layers.begin > layer) next_held = std::min(next_held, holding.layers.begin);
    }
    if (covered_to == layer) gaps.push_back({layer, next_held});
    layer = covered_to == layer ? next_held : covered_to;
  }
  return gaps;
}

bool Catalog::covers(SegmentName name, LayerRange layers, HolderId holder) const {
  const auto counts = [&](const Holding& holding) {
    return can_supply(holding) && (holder == 0 || holding.holder == holder);
  };
  return gaps(name, layers, std::ref(counts)).empty();
}

std::vector<SegmentName> Catalog::names_with(std::uint64_t high) const {
  std::vector<SegmentName> names;
  for (auto entry = holdings_.lower_bound({high, 0}); entry != holdings_.end() && entry->first.high == high;
       ++entry)
    names.push_back(entry->first);
  return names;
}

bool Catalog::awaits_copies(HolderId holder) const {
  return coming_.contains(holder) && coming_.at(holder) > 0;
}

}  // namespace millrace::schedule
