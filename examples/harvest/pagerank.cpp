// PageRank by power iteration. A step covers a slice of the edges, so it stays short on any graph.
#include <millrace/task.h>

#include "example.h"

namespace {

class PageRank : public millrace::harvest::IterativeTask {
 public:
  PageRank(std::string source, std::uint32_t iterations)
      : source_(std::move(source)), iterations_(iterations) {}

  void create() override {
    graph_ = example::load_graph(source_);
    out_degree_.resize(graph_.nodes);
    for (const example::Edge& edge : graph_.edges) ++out_degree_[edge.from];
    rank_.assign(graph_.nodes, 1.0 / graph_.nodes);
    inflow_.resize(graph_.nodes);
  }

  bool step() override {
    const std::size_t end = std::min(next_edge_ + kEdgesPerStep, graph_.edges.size());
    for (; next_edge_ < end; ++next_edge_) {
      const example::Edge edge = graph_.edges[next_edge_];
      inflow_[edge.to] += rank_[edge.from] / out_degree_[edge.from];
    }
    if (next_edge_ == graph_.edges.size()) finish_iteration();
    return done_ < iterations_;
  }

  bool save(const std::filesystem::path& folder) override {
    example::State(folder, std::ios::out).copy(done_, next_edge_, rank_, inflow_);
    return true;
  }

  void restore(const std::filesystem::path& folder) override {
    example::State(folder, std::ios::in).copy(done_, next_edge_, rank_, inflow_);
  }

  void print_top() const {
    std::vector<std::uint32_t> order(graph_.nodes);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater(), [&](std::uint32_t node) { return rank_[node]; });
    order.resize(std::min<std::size_t>(order.size(), 5));
    for (const std::uint32_t node : order) std::printf("node %u rank %.17g\n", node, rank_[node]);
  }

 private:
  static constexpr std::size_t kEdgesPerStep = 200'000;
  static constexpr double kDamping = 0.85;

  void finish_iteration() {
    // What did not flow along an edge, from damping and from nodes without one, is spread evenly.
    const double spread =
        (1 - kDamping * std::accumulate(inflow_.begin(), inflow_.end(), 0.0)) / graph_.nodes;
    for (std::uint32_t node = 0; node < graph_.nodes; ++node) rank_[node] = spread + kDamping * inflow_[node];
    std::ranges::fill(inflow_, 0);
    next_edge_ = 0;
    ++done_;
  }

  std::string source_;
  std::uint32_t iterations_;
  example::Graph graph_;
  std::vector<std::uint32_t> out_degree_;
  std::vector<double> rank_;
  std::vector<double> inflow_;
  std::size_t next_edge_ = 0;
  std::uint32_t done_ = 0;
};

}  // namespace

int main(int argc, char** argv) {
  return example::guarded_main(argc, argv, 2, "pagerank EDGE_FILE|random:NODES ITERATIONS",
                               [](const auto& words) {
                                 PageRank task(words[0], example::whole_number(words[1], "ITERATIONS"));
                                 if (millrace::harvest::run(task)) task.print_top();
                               });
}
