#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <utility>
#include <vector>

#include "schedule/scheduler.h"

namespace millrace::schedule {

// A stage or a link, as something that batches keep busy.
struct Resource {
  int pipeline = 0;  // The index of the resource's pipeline, or 0 if no flow passes the resource.
  int index = 0;     // The resource's index within its pipeline, counting nodes first and then links.
  double share = 0;  // The share of the pipeline's flow that passes the resource.
  int allotted = 0;  // Prompt tokens that the next batch will send through it.
};

struct Link;

// A stage, with the scheduler's record of its speed and KV use.
struct Node : Resource {
  Stage stage;
  int capacity_blocks = 0;
  double speed = 1;
  bool active = false;  // The stage lies on a path of edges. An inactive stage is draining.
  bool is_vacating = false;
  std::vector<Link*> out;
  StageUse use;
  int peak_blocks = 0;     // The most blocks that were ever held, for requests and the prefix cache.
  int peak_sequences = 0;  // The most sequences that were ever held.
  int leaving = 0;         // Sequences without a request whose blocks will be free, or cached, shortly.

  [[nodiscard]] bool takes_sequences() const { return active && !is_vacating; }
  [[nodiscard]] int available_blocks() const { return capacity_blocks - use.used_blocks; }
  [[nodiscard]] int available_sequences() const { return stage.sequences - use.running - leaving; }
  [[nodiscard]] int free_blocks() const { return available_blocks() - use.cached_blocks; }
  [[nodiscard]] bool has_stayed_within(int blocks, int sequences) const {
    return peak_blocks <= blocks && peak_sequences <= sequences;
  }
};

// An edge of the topology, with its state in routing.
struct Link : Resource {
  Edge edge;
  Node* from = nullptr;  // Null for the coordinator.
  Node* to = nullptr;
  // The routing weight: the edge's flow, scaled by the speed of the stages that it leads to.
  double weight = 0;
  double credit = 0;  // The link's credit in the weighted round-robin.
};

// Stages that flow connects. Pipelines share nothing, so each is paced by itself.
struct Pipeline {
  std::vector<const Node*> nodes;
  std::vector<const Link*> links;
  double share = 0;  // The pipeline's share of all flow.
};

// A topology, indexed for routing. A Node stays where it is for as long as its stage is listed.
class Network {
 public:
  // Throws Error if an edge names an unlisted stage or skips a layer.
  static void validate(const Topology& topology);

  // Takes a new topology. Every earlier pointer to a Link or Pipeline becomes invalid.
  void replace(Topology topology, double kv_fill);
  // Returns true if the change of speed was large enough to be taken. Pipelines stay valid, with new shares.
  bool set_speed(StageId stage, double speed);

  [[nodiscard]] const Node* find(StageId stage) const;
  [[nodiscard]] Node* find(StageId stage) { return const_cast<Node*>(std::as_const(*this).find(stage)); }
  [[nodiscard]] Link* link(const Node* from, const Node* to);  // Null if there is none.
  [[nodiscard]] const std::map<StageId, Node>& nodes() const { return nodes_; }
  // The first pipeline is empty: it stands for the stages that are spare or draining.
  [[nodiscard]] const std::vector<Pipeline>& pipelines() const { return pipelines_; }
  [[nodiscard]] int longest_blocks() const { return longest_blocks_; }

  // The seconds saved by returning from `last` straight to `first`, instead of through the coordinator.
  [[nodiscard]] double shortcut_s(const Node* first, const Node* last);

  // The next path by smooth weighted round-robin, among those whose links all pass `open` and whose stages
  // could hold `blocks` if empty. Empty if there is none.
  std::vector<Node*> choose(int blocks, const std::function<bool(const Link&)>& open);

  // True if the stage serves clearly more than its share of the running sequences.
  [[nodiscard]] bool crowded(const Node& node) const;

 private:
  struct Search;

  void connect(const std::vector<Edge>& edges);
  void group();
  void weigh();
  [[nodiscard]] int widest_blocks(bool with_spares) const;
  bool extend(std::vector<Link*>& choices, Search& search);

  std::map<StageId, Node> nodes_;
  std::vector<Node*> order_;  // The active nodes; every link leads to a later one.
  std::vector<Link> links_;
  std::vector<Link*> entries_;
  std::vector<Pipeline> pipelines_{1};
  std::map<std::pair<StageId, StageId>, double> returns_s_;
  int longest_blocks_ = 0;
  int longest_flowing_blocks_ = 0;
};

}  // namespace millrace::schedule
