#include <algorithm>
#include <ranges>

#include "plan/annealing.h"
#include "plan/chains.h"
#include "plan/flow_beam.h"
#include "plan/flow_graph.h"
#include "plan/methods.h"

namespace millrace::plan {
namespace {

using cluster::kCoordinator;

// Each round aims at the best flow so far plus one of these shares of its gap to the bound.
constexpr double kAims[] = {1, 0.5, 0.2, 0.05, 0.002};
constexpr int kBeamWidths[] = {30, 300, 3000, 10000};
constexpr double kBeamShareOfTime = 0.6;
constexpr double kReorderShareOfTime = 0.1;
constexpr int kReordersForEachMachine = 100;
constexpr int kIdleFlowRounds = 15;
constexpr int kMostMachinesToPolish = 12;

// Turns a genome into a layout by trying to push a target flow through the model. Each machine in turn starts
// at the earliest layer where flow is waiting that it has a link to, and carries what it can to its own end.
class Decoder {
 public:
  Decoder(const Costs& costs, bool overlap) : costs_(costs), overlap_(overlap) {}

  // Returns the mean number of layers by which the flow falls short of the model's end. 0 means that the
  // layout carries the target.
  double shortfall(const Genome& genome, double target, Layout* layout = nullptr) {
    waiting_.assign(1, {0, kCoordinator, target});
    for (const Gene& gene : genome) {
      const LayerRange range = carry(gene, target * 1e-9);
      if (layout != nullptr) (*layout)[gene.machine].layers = range;
      if (waiting_.empty()) return 0;
    }
    double left = 0;
    for (const Waiting& flow : waiting_) left += flow.amount * (costs_.layers() - flow.layer);
    return left / target;
  }

 private:
  struct Waiting {
    int layer;
    int machine;
    double amount;
  };

  LayerRange carry(const Gene& gene, double dust) {
    const auto linked = [&](const Waiting& flow) {
      return costs_.link_capacity(flow.machine, gene.machine) > 0;
    };
    const auto first = std::ranges::find_if(waiting_, linked);
    if (first == waiting_.end() || gene.layers == 0) return {};
    const LayerRange range{first->layer, costs_.problem().model.cut_after(first->layer + gene.layers - 1)};
    const bool last = range.end == costs_.layers();
    double capacity = costs_.stage(gene.machine, range).capacity;
    if (last) capacity = std::min(capacity, costs_.link_capacity(gene.machine, kCoordinator));
    if (capacity <= 0) return {};

    double carried = 0;
    auto flow = first;
    for (; flow != waiting_.end() && carried < capacity &&
           flow->layer < (overlap_ ? range.end : range.begin + 1);
         ++flow) {
      const double taken = std::min(
          {flow->amount, capacity - carried, costs_.link_capacity(flow->machine, gene.machine, flow->layer)});
      flow->amount -= taken;
      carried += taken;
    }
    waiting_.erase(std::remove_if(first, flow, [&](const Waiting& left) { return left.amount <= dust; }),
                   flow);
    if (!last) {
      waiting_.insert(std::ranges::upper_bound(waiting_, range.end, {}, &Waiting::layer),
                      {range.end, gene.machine, carried});
    }
    return range;
  }

  const Costs& costs_;
  bool overlap_;
  std::vector<Waiting> waiting_;  // By layer.
};

class FlowSearch {
 public:
  FlowSearch(const Costs& costs, const Options& options)
      : costs_(costs),
        overlap_(options.partial_overlap),
        deadline_(options.time_limit_s),
        random_(options.seed),
        decoder_(costs, overlap_),
        bound_(area_bound(costs)),
        best_(costs.machines()) {
    if (!options.current.empty()) offer(options.current);
  }

  Layout run() {
    if (bound_ <= 0) return best_;
    double share = 1;
    while (share > 1e-6 && best_flow_ < share * bound_) {
      offer(fresh_genome(share * bound_), share * bound_);
      share *= 0.9;
    }
    for (const Method method : {Method::kPetals, Method::kSwarm})
      offer(baseline_layout(costs_, {.method = method}));
    std::vector<Layout> chains = regional_chains(costs_, bound_, deadline_);
    for (Layout& layout : chains) reorder(layout);
    pack();
    for (const Layout& layout : chains) offer(layout);
    const long longest = 300L * costs_.machines() * std::min(costs_.machines(), 30);
    long steps = 50L * costs_.machines();
    for (int round = 0, idle = 0; idle < kIdleFlowRounds && !finished(); ++round) {
      const double before = best_flow_;
      anneal(kAims[round % std::size(kAims)], steps, round % 2 == 0);
      idle = best_flow_ > before || steps < longest ? 0 : idle + 1;
      steps = std::min(longest, steps * 3 / 2);
    }
    if (costs_.machines() <= kMostMachinesToPolish) polish();
    return best_;
  }

 private:
  [[nodiscard]] bool finished() const { return meets(best_flow_, bound_) || deadline_.passed(); }
  int below(int bound) { return static_cast<int>(random_.below(bound)); }

  double offer(const Layout& layout) {
    const double flow = FlowGraph(costs_, layout, overlap_).max_flow();
    if (flow > best_flow_) {
      best_flow_ = flow;
      best_ = layout;
    }
    return flow;
  }

  void offer(const Genome& genome, double target) {
    Layout layout(costs_.machines());
    decoder_.shortfall(genome, target, &layout);
    const double before = best_flow_;
    if (offer(layout) > before) best_genome_ = genome;
  }

  [[nodiscard]] Genome fresh_genome(double target) const {
    Genome genome(costs_.machines());
    for (int i = 0; i < costs_.machines(); ++i) genome[i] = {i, best_layer_count(costs_, i, target)};
    return genome;
  }

  // Slow links carry a little flow round a chain's narrowest machines, where another chain has time for it.
  // How much depends on the order, so neighbours change places or hand each other a layer.
  void reorder(Layout& layout) {
    const Deadline deadline(kReorderShareOfTime * deadline_.left_s());
    double flow = FlowGraph(costs_, layout, overlap_).max_flow();
    for (int step = 0; step < kReordersForEachMachine * costs_.machines() && flow > 0 && !deadline.passed();
         ++step) {
      const int a = below(costs_.machines());
      const LayerRange first = layout[a].layers;
      const auto link = [&](int to) {
        return !layout[to].layers.empty() && layout[to].layers.begin == first.end
                   ? costs_.link_capacity(a, to)
                   : 0;
      };
      const int b = std::ranges::max(std::views::iota(0, costs_.machines()), {}, link);
      if (first.empty() || link(b) == 0) continue;
      const LayerRange second = layout[b].layers;
      const bool swaps = below(4) > 0;
      const int cut = swaps ? first.begin + second.size() : first.end + 2 * below(2) - 1;
      Layout trial = layout;
      trial[swaps ? b : a].layers = {first.begin, cut};
      trial[swaps ? a : b].layers = {cut, second.end};
      const auto fits = [&](int one) {
        return !trial[one].layers.empty() && costs_.stage(one, trial[one].layers).capacity > 0;
      };
      if (!fits(a) || !fits(b)) continue;
      const double trial_flow = FlowGraph(costs_, trial, overlap_).max_flow();
      if (meets(trial_flow, flow)) std::tie(layout, flow) = std::tie(trial, trial_flow);
    }
  }

  // Bisects on the target with ever wider beams, until links turn out to be what limits the flow.
  void pack() {
    const Deadline deadline(kBeamShareOfTime * deadline_.left_s());
    for (const int width : kBeamWidths) {
      double too_high = bound_;
      for (int attempt = 0; attempt < 7 && !finished() && !deadline.passed(); ++attempt) {
        const double target = attempt == 0 ? bound_ : (best_flow_ + too_high) / 2;
        const Genome genome = pack_by_beam(costs_, target, overlap_, width, deadline);
        if (genome.empty()) {
          too_high = target;
          continue;
        }
        offer(genome, target);
        if (!meets(best_flow_, target)) return;
        if (best_flow_ >= too_high) too_high = bound_;
      }
    }
  }

  void mutate(Genome& genome) {
    const int size = static_cast<int>(genome.size());
    const int a = below(size);
    const int b = below(2) == 0 ? below(size) : std::clamp(a + below(9) - 4, 0, size - 1);
    const auto resize = [&](Gene& gene) {
      const int most = costs_.max_layers(gene.machine);
      gene.layers = below(4) == 0 ? below(most + 1) : std::clamp(gene.layers + 2 * below(2) - 1, 0, most);
    };
    const auto low = genome.begin() + std::min(a, b);
    const auto high = genome.begin() + std::max(a, b) + 1;
    const int move = below(10);
    if (move < 3) {
      resize(genome[a]);
      if (move == 0) resize(genome[b]);
    } else if (move < 6) {
      if (move == 3) resize(genome[a]);
      std::swap(genome[a], genome[b]);
    } else if (move < 9) {
      std::rotate(low,
                  move == 6   ? low + 1
                  : move == 7 ? high - 1
                              : low + below(static_cast<int>(high - low)),
                  high);
    } else {
      std::reverse(low, high);
    }
  }

  void anneal(double aim, long steps, bool from_best) {
    const auto next_target = [&] { return best_flow_ + aim * (bound_ - best_flow_); };
    double target = next_target();
    Genome genome = from_best && !best_genome_.empty() ? best_genome_ : fresh_genome(target);
    Genome trial;
    double shortfall = decoder_.shortfall(genome, target);
    // A move shifts about one machine's part of the model.
    const double scale = static_cast<double>(costs_.layers()) / costs_.machines();
    for (Cooling cooling(steps, 0.1 * scale, 0.003 * scale, deadline_); cooling.step();) {
      if (shortfall == 0) {
        offer(genome, target);
        if (finished() || next_target() <= target) return;
        target = next_target();
        shortfall = decoder_.shortfall(genome, target);
        continue;
      }
      trial = genome;
      mutate(trial);
      const double trial_shortfall = decoder_.shortfall(trial, target);
      if (!cooling.accepts(shortfall - trial_shortfall, random_)) continue;
      genome.swap(trial);
      shortfall = trial_shortfall;
    }
    offer(genome, target);
  }

  // The decoder shares flow out greedily, so it cannot reach every layout. On a small cluster there is time
  // to move ranges freely and solve each max flow.
  void polish() {
    Layout layout = best_;
    double flow = best_flow_;
    for (Cooling cooling(3000L * costs_.machines(), 0.3, 0.02, deadline_);
         cooling.step() && !meets(best_flow_, bound_);) {
      Layout trial = layout;
      for (int changes = 1 + below(3); changes > 0; --changes) {
        const int machine = below(costs_.machines());
        const int count = below(costs_.max_layers(machine) + 1);
        const int begin = below(costs_.layers() - count + 1);
        const bool allowed = costs_.stage(machine, {begin, begin + count}).capacity > 0;
        trial[machine].layers = allowed ? LayerRange{begin, begin + count} : LayerRange{};
      }
      const double trial_flow = offer(trial);
      if (!cooling.accepts((trial_flow - flow) / (best_flow_ + 1e-9), random_)) continue;
      layout = trial;
      flow = trial_flow;
    }
  }

  const Costs& costs_;
  bool overlap_;
  Deadline deadline_;
  Random random_;
  Decoder decoder_;
  double bound_;
  Layout best_;
  Genome best_genome_;
  double best_flow_ = 0;
};

}  // namespace

Layout search_flow(const Costs& costs, const Options& options) { return FlowSearch(costs, options).run(); }

}  // namespace millrace::plan
