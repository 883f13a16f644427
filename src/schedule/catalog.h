#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <set>
#include <span>
#include <vector>

#include "base/segment.h"

namespace millrace::schedule {

using HolderId = std::uint64_t;  // A worker with a store of conversations. 0 is none.

// Some layers of a segment, in one worker's store.
struct Holding {
  HolderId holder = 0;
  LayerRange layers;
  bool is_coming = false;  // The holder has been told to fetch them, and has not answered yet.
};

// Which workers hold which layers of each segment, for all models. It only records what they report.
class Catalog {
 public:
  // A holding replaces an earlier one of the same holder and layers.
  void add(SegmentName name, Holding holding);
  void remove(SegmentName name, HolderId holder, LayerRange layers);
  void forget(HolderId holder);
  // An absent holder's segments cannot be had, but are remembered for its return.
  void set_absent(HolderId holder, bool is_absent);

  [[nodiscard]] std::span<const Holding> holdings(SegmentName name) const;
  [[nodiscard]] bool can_supply(const Holding& holding) const {
    return !holding.is_coming && !absent_.contains(holding.holder);
  }
  // The parts of `layers` that none of the holdings which `counts` picks has.
  [[nodiscard]] std::vector<LayerRange> gaps(SegmentName name, LayerRange layers,
                                             const std::function<bool(const Holding&)>& counts) const;
  // Whether all the layers can be had now, from `holder` alone if that is given.
  [[nodiscard]] bool covers(SegmentName name, LayerRange layers, HolderId holder = 0) const;
  [[nodiscard]] std::vector<SegmentName> names_with(std::uint64_t high) const;
  [[nodiscard]] bool awaits_copies(HolderId holder) const;

 private:
  std::map<SegmentName, std::vector<Holding>> holdings_;
  std::set<HolderId> absent_;
  std::map<HolderId, int> coming_;  // How many of each holder's holdings are coming.
};

}  // namespace millrace::schedule
