#pragma once

#include "schedule/saving_costs.h"

namespace millrace::sim {

// The simulated workers' stores of conversations. They never fill up, and saving takes no time.
class Disks {
 public:
  [[nodiscard]] const schedule::Catalog& catalog() const { return catalog_; }
  [[nodiscard]] double stored_bytes(schedule::StageId stage) const {
    return stored_bytes_.contains(stage) ? stored_bytes_.at(stage) : 0;
  }

  // Gives the stage a store.
  void add(schedule::Stage& stage) {
    stage.store.holder = stage.id + 1;
    stages_[stage.id] = stage;
  }

  void save(const schedule::Route& route, std::span<const Segment> segments) {
    for (const Segment& segment : segments) {
      for (const schedule::Hop& hop : route) {
        const schedule::Stage& stage = stages_.at(hop.stage);
        const LayerRange layers{hop.layer, stage.layers.end};
        if (catalog_.covers(segment.name, layers, stage.store.holder)) continue;
        catalog_.add(segment.name, {stage.store.holder, layers});
        stored_bytes_[hop.stage] += stage.store.bytes_of(segment);
      }
    }
  }

  [[nodiscard]] double restoring_s(schedule::StageId stage, std::span<const Segment> segments) const {
    return schedule::restoring_s(catalog_, stages_.at(stage), segments);
  }

 private:
  schedule::Catalog catalog_;
  std::map<schedule::StageId, schedule::Stage> stages_;
  std::map<schedule::StageId, double> stored_bytes_;
};

}  // namespace millrace::sim
