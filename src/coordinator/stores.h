#pragma once

#include "coordinator/target.h"
#include "wire/segments.h"

namespace millrace::coordinator {

// The workers' stores of conversations, seen together. It keeps the catalog, and has workers copy segments,
// so that each layer is on two disks, and is waiting on the worker that a new plan gives it to.
class Stores {
 public:
  // Both outlive it.
  Stores(Cluster& cluster, const Target& target) : cluster_(cluster), target_(target) {}

  [[nodiscard]] const schedule::Catalog& catalog() const { return catalog_; }
  void take_report(Worker& worker, const wire::StoredT& report);
  // Call this when a worker's state has changed, and before a worker that is gone is forgotten.
  void follow(const Worker& worker);

  // What `asker` is told, so that it can get these layers of the segment.
  [[nodiscard]] std::unique_ptr<wire::WantedT> directions(const Segment& segment, LayerRange layers,
                                                          WorkerId asker) const;
  // Tells the segments' holders that they are in use, and orders the copies that they lack.
  void keep(ModelId model, std::span<const SegmentName> names);
  // Whether the workers of the model's next plan are still fetching segments.
  [[nodiscard]] bool is_preparing(ModelId model) const;
  void clear();

 private:
  [[nodiscard]] std::vector<const StageSpec*> coming_stages(ModelId model) const;
  [[nodiscard]] double speed(WorkerId from, WorkerId to) const;
  [[nodiscard]] const Worker* second_home(const Worker& first) const;
  void spread(ModelId model, std::span<const SegmentName> names);
  void order_copy(SegmentName name, LayerRange layers, WorkerId to, bool hurries);

  Cluster& cluster_;
  const Target& target_;
  schedule::Catalog catalog_;
  std::map<WorkerId, wire::CopyT> orders_;  // Those that spread() has yet to send.
};

}  // namespace millrace::coordinator
