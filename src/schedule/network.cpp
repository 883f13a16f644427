#include "schedule/network.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <set>
#include <tuple>
#include <utility>

#include "base/error.h"

namespace millrace::schedule {
namespace {

constexpr double kSpeedStep = 1.15;  // Smaller changes of speed are noise.

// The edges that lie on a path from the coordinator back to it.
std::vector<bool> on_paths(const std::vector<Edge>& edges, bool with_spares) {
  const auto reach = [&](StageId Edge::* tail, StageId Edge::* head) {
    std::multimap<StageId, StageId> next;
    for (const Edge& edge : edges) {
      if (with_spares || edge.flow > 0) next.emplace(edge.*tail, edge.*head);
    }
    std::set<StageId> seen{kCoordinator};
    for (std::vector<StageId> open{kCoordinator}; !open.empty();) {
      const auto [first, last] = next.equal_range(open.back());
      open.pop_back();
      for (auto it = first; it != last; ++it) {
        if (seen.insert(it->second).second) open.push_back(it->second);
      }
    }
    return seen;
  };
  const std::set<StageId> ahead = reach(&Edge::from, &Edge::to);
  const std::set<StageId> behind = reach(&Edge::to, &Edge::from);
  std::vector<bool> result;
  result.reserve(edges.size());
  for (const Edge& edge : edges) {
    result.push_back((with_spares || edge.flow > 0) && ahead.contains(edge.from) && behind.contains(edge.to));
  }
  return result;
}

double total_weight(const std::vector<Link*>& links) {
  double total = 0;
  for (const Link* link : links) total += link->weight;
  return total;
}

}  // namespace

void Network::validate(const Topology& topology) {
  std::map<StageId, LayerRange> layers;
  for (const Stage& stage : topology.stages) {
    if (stage.id == kCoordinator || stage.layers.empty() || !stage.seconds || stage.limits.tokens < 1 ||
        stage.limits.decodes < 1 || !layers.emplace(stage.id, stage.layers).second) {
      throw Error("stage {} is listed twice, or lacks layers, costs or batch limits", stage.id);
    }
  }
  const auto range = [&](StageId id, LayerRange coordinator) {
    if (id == kCoordinator) return coordinator;
    if (!layers.contains(id)) throw Error("an edge names stage {}, which is not listed", id);
    return layers.at(id);
  };
  for (const Edge& edge : topology.edges) {
    const int layer = range(edge.from, {0, 0}).end;
    if (edge.from == edge.to || !range(edge.to, {topology.layers, topology.layers + 1}).contains(layer)) {
      throw Error("the edge from stage {} to stage {} does not lead to layer {}", edge.from, edge.to, layer);
    }
  }
}

void Network::replace(Topology topology, double kv_fill) {
  std::set<StageId> listed;
  for (Stage& stage : topology.stages) {
    listed.insert(stage.id);
    Node& node = nodes_[stage.id];
    static_cast<Resource&>(node) = {};
    node.capacity_blocks = static_cast<int>(stage.kv_blocks * kv_fill);
    node.stage = std::move(stage);
    node.active = false;
    node.out.clear();
  }
  std::erase_if(nodes_, [&](const auto& entry) { return !listed.contains(entry.first); });
  returns_s_.clear();
  for (const Edge& edge : topology.returns) returns_s_[{edge.from, edge.to}] = edge.latency_s;

  connect(topology.edges);
  group();
  weigh();
  longest_blocks_ = widest_blocks(true);
  longest_flowing_blocks_ = widest_blocks(false);
}

void Network::connect(const std::vector<Edge>& edges) {
  const std::vector<bool> usable = on_paths(edges, true);
  const std::vector<bool> flowing = on_paths(edges, false);
  const bool only_spares = std::ranges::count(flowing, true) == 0;
  links_.clear();
  entries_.clear();
  order_.clear();
  links_.reserve(edges.size());
  for (std::size_t i = 0; i < edges.size(); ++i) {
    if (!usable[i]) continue;
    Link& link = links_.emplace_back();
    link.edge = edges[i];
    if (!flowing[i]) link.edge.flow = only_spares ? 1 : 0;
    if (link.edge.from != kCoordinator) link.from = &nodes_.at(link.edge.from);
    if (link.edge.to != kCoordinator) link.to = &nodes_.at(link.edge.to);
    (link.from ? link.from->out : entries_).push_back(&link);
    if (link.to && !std::exchange(link.to->active, true)) order_.push_back(link.to);
  }
  std::ranges::stable_sort(order_, {}, [](const Node* node) { return node->stage.layers.end; });
}

void Network::group() {
  std::map<const Node*, std::vector<Node*>> neighbours;
  for (const Link& link : links_) {
    if (link.edge.flow == 0 || !link.from || !link.to) continue;
    neighbours[link.from].push_back(link.to);
    neighbours[link.to].push_back(link.from);
  }
  pipelines_.assign(1, {});
  for (const Link* entry : entries_) {
    if (entry->edge.flow == 0 || entry->to->pipeline != 0) continue;
    const int number = static_cast<int>(pipelines_.size());
    Pipeline& pipeline = pipelines_.emplace_back();
    for (std::vector<Node*> open{entry->to}; !open.empty();) {
      Node* node = open.back();
      open.pop_back();
      if (std::exchange(node->pipeline, number) == number) continue;
      node->index = static_cast<int>(pipeline.nodes.size());
      pipeline.nodes.push_back(node);
      open.insert(open.end(), neighbours[node].begin(), neighbours[node].end());
    }
  }
  for (Link& link : links_) {
    if (link.edge.flow == 0) continue;
    link.pipeline = (link.to ? link.to : link.from)->pipeline;
    Pipeline& pipeline = pipelines_[link.pipeline];
    link.index = static_cast<int>(pipeline.nodes.size() + pipeline.links.size());
    pipeline.links.push_back(&link);
  }
}

void Network::weigh() {
  // A stage's onward speed is its own speed, or the mean onward speed of its next stages if that is lower.
  std::map<const Node*, double> onward;
  for (auto it = order_.rbegin(); it != order_.rend(); ++it) {
    Node& node = **it;
    double flow = 0;
    for (Link* link : node.out) {
      link->weight = link->edge.flow * (link->to ? onward[link->to] : node.speed);
      flow += link->edge.flow;
    }
    onward[&node] = flow > 0 ? std::min(node.speed, total_weight(node.out) / flow) : node.speed;
    node.share = 0;
  }

  std::vector<double> weights(pipelines_.size());
  for (Link* entry : entries_) {
    entry->weight = entry->edge.flow * onward[entry->to];
    weights[entry->pipeline] += entry->weight;
  }
  const double total = total_weight(entries_);
  for (std::size_t i = 1; i < pipelines_.size(); ++i) pipelines_[i].share = weights[i] / total;
  const auto spread = [](Link& link, double share) {
    link.share = share;
    if (link.to) link.to->share += share;
  };
  for (Link* entry : entries_) {
    if (entry->weight > 0) spread(*entry, entry->weight / weights[entry->pipeline]);
  }
  for (const Node* node : order_) {
    const double out = total_weight(node->out);
    for (Link* link : node->out) {
      if (link->weight > 0) spread(*link, node->share * link->weight / out);
    }
  }
}

int Network::widest_blocks(bool with_spares) const {
  std::map<const Node*, int> onward{{nullptr, std::numeric_limits<int>::max()}};
  const auto best = [&](const std::vector<Link*>& links) {
    int blocks = 0;
    for (const Link* link : links) {
      if (with_spares || link->edge.flow > 0) blocks = std::max(blocks, onward[link->to]);
    }
    return blocks;
  };
  for (auto it = order_.rbegin(); it != order_.rend(); ++it) {
    onward[*it] = std::min((*it)->capacity_blocks, best((*it)->out));
  }
  return best(entries_);
}

bool Network::set_speed(StageId stage, double speed) {
  const auto found = nodes_.find(stage);
  if (found == nodes_.end() || !std::isfinite(speed)) return false;
  speed = std::clamp(speed, 1e-3, 1e3);
  double& known = found->second.speed;
  if (speed < known * kSpeedStep && known < speed * kSpeedStep) return false;
  known = speed;
  weigh();
  return true;
}

const Node* Network::find(StageId stage) const {
  const auto found = nodes_.find(stage);
  return found == nodes_.end() ? nullptr : &found->second;
}

Link* Network::link(const Node* from, const Node* to) {
  const std::vector<Link*>& links = from ? from->out : entries_;
  const auto found = std::ranges::find(links, to, &Link::to);
  return found == links.end() ? nullptr : *found;
}

double Network::shortcut_s(const Node* first, const Node* last) {
  const Link* out = link(nullptr, first);
  const Link* back = link(last, nullptr);
  if (!out || !back) return 0;
  const double detour_s = out->edge.latency_s + back->edge.latency_s;
  if (first == last) return detour_s;
  const auto direct = returns_s_.find({last->stage.id, first->stage.id});
  return direct == returns_s_.end() ? 0 : detour_s - direct->second;
}

bool Network::crowded(const Node& node) const {
  int running = 0;
  for (const Link* entry : entries_) running += entry->to->use.running;
  return node.use.running > 2 + 1.2 * running * node.share * pipelines_[node.pipeline].share;
}

struct Network::Search {
  int blocks;
  bool with_spares;
  const std::function<bool(const Link&)>& open;
  std::set<const Node*> dead_ends;
  std::vector<Node*> path;
};

std::vector<Node*> Network::choose(int blocks, const std::function<bool(const Link&)>& open) {
  Search search{blocks, blocks > longest_flowing_blocks_, open};
  extend(entries_, search);
  std::ranges::reverse(search.path);
  return std::move(search.path);
}

bool Network::extend(std::vector<Link*>& choices, Search& search) {
  const auto usable = [&](const Link* link) {
    if (link->edge.flow == 0 && !search.with_spares) return false;
    if (link->to && (link->to->capacity_blocks < search.blocks || search.dead_ends.contains(link->to))) {
      return false;
    }
    return search.open(*link);
  };
  const auto rank = [&](const Link* link) {
    return std::tuple(link->weight > 0, link->to && !crowded(*link->to), link->credit + link->weight);
  };
  while (true) {
    Link* best = nullptr;
    for (Link* link : choices) {
      if (usable(link) && (!best || rank(link) > rank(best))) best = link;
    }
    if (!best) return false;
    if (best->to && !extend(best->to->out, search)) {
      search.dead_ends.insert(best->to);
      continue;
    }
    if (best->to) search.path.push_back(best->to);
    // Only links that could have been taken earn credit, and credit is capped, so that a link which reopens
    // does not get a burst of requests.
    const double limit = 2 * total_weight(choices);
    for (Link* link : choices) {
      if (link == best || !usable(link)) continue;
      link->credit = std::min(limit, link->credit + link->weight);
      best->credit = std::max(-limit, best->credit - link->weight);
    }
    return true;
  }
}

}  // namespace millrace::schedule
