#include <interfaces/highs_c_api.h>

#include <algorithm>
#include <cmath>
#include <memory>
#include <set>

#include "base/error.h"
#include "plan/annealing.h"
#include "plan/flow_graph.h"
#include "plan/methods.h"

// Helix's program. Machine i has a first layer s_i and a binary h for each size it may take, which give its
// end e_i. Each link has a flow f and a binary switch z. Maximise the flow F that leaves the coordinator,
// where
//   - a machine takes at most one size, passes on what it receives, and receives at most its capacity;
//   - a link carries flow only if switched on, and is on only if s_j = e_i (with overlap, s_j <= e_i < e_j);
//   - F is within the area bound B, and L * F <= the sum of h * k * min(T(k), B). Without these two rows the
//     relaxation is many times too high.
// Flows are in units of B, to keep the coefficients near one.
namespace millrace::plan {
namespace {

using cluster::kCoordinator;
using Terms = std::vector<std::pair<HighsInt, double>>;

constexpr double kNoLimit = 1e30;
constexpr double kWarmStartShareOfTime = 0.2;

Terms operator+(Terms left, const Terms& right) {
  left.insert(left.end(), right.begin(), right.end());
  return left;
}

Terms operator-(const Terms& left, Terms right) {
  for (auto& term : right) term.second = -term.second;
  return left + right;
}

// Each machine and the coordinator keep their fastest links, and the warm start keeps its own.
std::set<std::pair<int, int>> choose_links(const Costs& costs, int keep, const std::vector<Edge>& needed) {
  const cluster::Cluster& cluster = costs.problem().cluster;
  std::set<std::pair<int, int>> links;
  for (const Edge& edge : needed) links.emplace(edge.from, edge.to);
  for (int from = kCoordinator; from < cluster.size(); ++from) {
    std::vector<int> others;
    for (int step = 1; step <= cluster.size(); ++step) {
      const int to = (from + 1 + step) % (cluster.size() + 1) - 1;
      if (to != kCoordinator || keep == 0) others.push_back(to);
    }
    std::ranges::stable_sort(others, std::greater{}, [&](int to) {
      return std::max(cluster.link(from, to).bytes_per_s, cluster.link(to, from).bytes_per_s);
    });
    if (keep > 0 && std::ssize(others) > keep) others.resize(keep);
    for (const int to : others) links.insert({{from, to}, {to, from}});
  }
  std::erase_if(links, [&](const auto& link) { return !cluster.link(link.first, link.second).exists(); });
  return links;
}

class Program {
 public:
  Program(const Costs& costs, bool overlap, double bound, const std::set<std::pair<int, int>>& links)
      : costs_(costs), total_(costs.layers()), overlap_(overlap), bound_(bound) {
    Highs_setBoolOptionValue(highs_.get(), "output_flag", 0);
    Highs_setIntOptionValue(highs_.get(), "threads", 1);
    for (int i = 0; i < costs.machines(); ++i) add_machine(i);
    Terms area;
    for (const auto& [from, to] : links) add_link(from, to);
    for (const Machine& machine : machines_) {
      Terms capacity;
      for (const Size& size : machine.sizes) {
        capacity.emplace_back(size.column, size.capacity);
        area.emplace_back(size.column, size.capacity * size.layers / total_);
      }
      add_row(0, machine.in - machine.out, 0);
      add_row(0, capacity - machine.in, kNoLimit);
    }
    add_row(0, served_, 1);
    add_row(0, area - served_, kNoLimit);
  }

  void start_from(const Layout& layout, const std::vector<Edge>& edges) {
    std::vector<HighsInt> columns;
    std::vector<double> values;
    const auto set = [&](HighsInt column, int value) {
      columns.push_back(column);
      values.push_back(value);
    };
    for (int i = 0; i < costs_.machines(); ++i) {
      const LayerRange range = layout[i].layers;
      set(machines_[i].begin[0].first, range.begin);
      for (const Size& size : machines_[i].sizes) {
        set(size.column, size.layers == range.size() && size.begins.contains(range.begin) ? 1 : 0);
      }
    }
    std::set<std::pair<int, int>> on;
    for (const Edge& edge : edges) on.emplace(edge.from, edge.to);
    for (const auto& [link, column] : switches_) set(column, on.contains(link) ? 1 : 0);
    Highs_setSparseSolution(highs_.get(), static_cast<HighsInt>(columns.size()), columns.data(),
                            values.data());
  }

  MilpResult solve(double seconds, std::uint64_t seed) {
    Highs_setDoubleOptionValue(highs_.get(), "time_limit", std::max(seconds, 1e-3));
    Highs_setDoubleOptionValue(highs_.get(), "mip_rel_gap", 1e-6);
    Highs_setIntOptionValue(highs_.get(), "random_seed", static_cast<HighsInt>(seed % 1'000'000'007));
    if (Highs_run(highs_.get()) == kHighsStatusError) throw Error("the HiGHS solver failed");
    MilpResult result{Layout(costs_.machines()),
                      Highs_getModelStatus(highs_.get()) == kHighsModelStatusOptimal};
    HighsInt status = 0;
    Highs_getIntInfoValue(highs_.get(), "primal_solution_status", &status);
    if (status != kHighsSolutionStatusFeasible) return result;
    std::vector<double> values(columns_);
    Highs_getSolution(highs_.get(), values.data(), nullptr, nullptr, nullptr);
    for (int i = 0; i < costs_.machines(); ++i) {
      const int begin = static_cast<int>(std::lround(values[machines_[i].begin[0].first]));
      for (const Size& size : machines_[i].sizes) {
        if (values[size.column] > 0.5) result.layout[i].layers = {begin, begin + size.layers};
      }
    }
    return result;
  }

 private:
  // A layer count, and the first layers over which it has one capacity: the model's ends cost extra.
  struct Size {
    int layers;
    LayerRange begins;
    double capacity;
    HighsInt column;
  };
  struct Machine {
    std::vector<Size> sizes;
    Terms begin;
    Terms end;
    Terms in;
    Terms out;
  };

  HighsInt add_column(double most, bool integer, double gain = 0) {
    Highs_addCol(highs_.get(), -gain, 0, most, 0, nullptr, nullptr);
    if (integer) Highs_changeColIntegrality(highs_.get(), columns_, kHighsVarTypeInteger);
    return columns_++;
  }

  void add_row(double low, const Terms& terms, double high) {
    std::vector<HighsInt> columns;
    std::vector<double> factors;
    for (const auto& [column, factor] : terms) {
      columns.push_back(column);
      factors.push_back(factor);
    }
    const auto count = static_cast<HighsInt>(terms.size());
    MILLRACE_CHECK(Highs_addRow(highs_.get(), low, high, count, columns.data(), factors.data()) !=
                   kHighsStatusError);
  }

  void add_machine(int index) {
    Machine& machine = machines_.emplace_back();
    for (int layers = 1; layers <= costs_.max_layers(index); ++layers) {
      double previous = 0;
      for (int begin = 0; begin + layers <= total_; ++begin) {
        const double capacity = std::min(costs_.stage(index, {begin, begin + layers}).capacity / bound_, 1.0);
        if (capacity > 0 && capacity != previous)
          machine.sizes.push_back({layers, {begin, begin}, capacity, add_column(1, true)});
        if (capacity > 0) ++machine.sizes.back().begins.end;
        previous = capacity;
      }
    }
    machine.end = machine.begin = {{add_column(total_ - 1, true), 1}};
    Terms chosen;
    Terms earliest;
    Terms latest;
    for (const Size& size : machine.sizes) {
      machine.end.emplace_back(size.column, size.layers);
      chosen.emplace_back(size.column, 1);
      earliest.emplace_back(size.column, size.begins.begin);
      latest.emplace_back(size.column, size.begins.end - 1);
    }
    add_row(0, chosen, 1);
    add_row(0, machine.begin - earliest, kNoLimit);
    add_row(0, latest - machine.begin, kNoLimit);
  }

  void add_link(int from, int to) {
    const double capacity = std::min(costs_.link_capacity(from, to) / bound_, 1.0);
    const Terms flow = {{add_column(capacity, false, from == kCoordinator ? 1 : 0), 1}};
    const HighsInt on = add_column(1, true);
    switches_.push_back({{from, to}, on});
    add_row(0, Terms{{on, capacity}} - flow, kNoLimit);
    // With the switch on, `terms` is at most `most`.
    const auto require = [&](const Terms& terms, int most) {
      add_row(-kNoLimit, terms + Terms{{on, total_ + 1}}, most + total_ + 1);
    };
    (from == kCoordinator ? served_ : machines_[from].out).push_back(flow[0]);
    if (to == kCoordinator) return require(Terms{} - machines_[from].end, -total_);
    machines_[to].in.push_back(flow[0]);
    if (from == kCoordinator) return require(machines_[to].begin, 0);
    require(machines_[to].begin - machines_[from].end, 0);
    require(machines_[from].end - (overlap_ ? machines_[to].end : machines_[to].begin), overlap_ ? -1 : 0);
  }

  const Costs& costs_;
  int total_;
  bool overlap_;
  double bound_;
  std::unique_ptr<void, void (*)(void*)> highs_{Highs_create(), Highs_destroy};
  HighsInt columns_ = 0;
  std::vector<Machine> machines_;
  std::vector<std::pair<std::pair<int, int>, HighsInt>> switches_;
  Terms served_;
};

}  // namespace

MilpResult solve_milp(const Costs& costs, const Options& options) {
  const Deadline deadline(options.time_limit_s);
  const double bound = area_bound(costs);
  Options brief = options;
  brief.time_limit_s *= kWarmStartShareOfTime;
  const Layout start = options.warm_start ? search_flow(costs, brief) : Layout(costs.machines());
  FlowGraph graph(costs, start, options.partial_overlap);
  const double start_flow = graph.solve();
  if (meets(start_flow, bound)) return {start, true};
  std::erase_if(graph.edges, [](const Edge& edge) { return edge.flow_tokens_per_s == 0; });

  const auto links = choose_links(costs, options.prune_to_links, graph.edges);
  Program program(costs, options.partial_overlap, bound, links);
  if (start_flow > 0) program.start_from(start, graph.edges);
  MilpResult result = program.solve(deadline.left_s(), options.seed);
  if (FlowGraph(costs, result.layout, options.partial_overlap).max_flow() < start_flow) result.layout = start;
  result.proven =
      result.proven && options.partial_overlap && links.size() == choose_links(costs, 0, {}).size();
  return result;
}

}  // namespace millrace::plan
