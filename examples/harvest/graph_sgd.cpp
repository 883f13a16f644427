// Factorises a graph's adjacency matrix by stochastic gradient descent: the product of two nodes' vectors
// should be 1 for an edge, and 0 for a pair drawn at random.
#include <millrace/task.h>

#include <cmath>

#include "example.h"

namespace {

class GraphSgd : public millrace::harvest::IterativeTask {
 public:
  GraphSgd(std::string source, std::uint32_t epochs) : source_(std::move(source)), epochs_(epochs) {}

  void create() override {
    graph_ = example::load_graph(source_);
    for (std::vector<float>* factors : {&sources_, &targets_}) {
      factors->resize(kRank * graph_.nodes);
      for (float& factor : *factors) factor = static_cast<float>(random() % 1000) * 2e-4F;
    }
  }

  bool step() override {
    const std::size_t end = std::min(next_edge_ + kEdgesPerStep, graph_.edges.size());
    for (; next_edge_ < end; ++next_edge_) {
      const example::Edge edge = graph_.edges[next_edge_];
      squared_error_ += descend(edge.from, edge.to, 1);
      squared_error_ += descend(edge.from, random() % graph_.nodes, 0);
    }
    if (next_edge_ == graph_.edges.size()) {
      last_error_ = std::sqrt(squared_error_ / (2.0 * static_cast<double>(graph_.edges.size())));
      if (done_++ == 0) first_error_ = last_error_;
      squared_error_ = 0;
      next_edge_ = 0;
    }
    return done_ < epochs_;
  }

  bool save(const std::filesystem::path& folder) override {
    copy_state({folder, std::ios::out});
    return true;
  }

  void restore(const std::filesystem::path& folder) override { copy_state({folder, std::ios::in}); }

  void print_errors() const {
    std::printf("rmse first epoch %.17g last epoch %.17g\n", first_error_, last_error_);
  }

 private:
  static constexpr std::size_t kRank = 16;
  static constexpr std::size_t kEdgesPerStep = 20'000;
  static constexpr float kLearningRate = 0.05F;

  // One word of state, so that it can be saved.
  std::uint32_t random() { return (random_ = random_ * 6364136223846793005U + 1442695040888963407U) >> 33; }

  double descend(std::uint32_t from, std::uint32_t to, float wanted) {
    float* source = &sources_[kRank * from];
    float* target = &targets_[kRank * to];
    const float error = wanted - std::inner_product(source, source + kRank, target, 0.0F);
    for (std::size_t k = 0; k < kRank; ++k) {
      const float before = source[k];
      source[k] += kLearningRate * error * target[k];
      target[k] += kLearningRate * error * before;
    }
    return error * error;
  }

  void copy_state(example::State state) {
    state.copy(done_, next_edge_, random_, squared_error_, first_error_, sources_, targets_);
  }

  std::string source_;
  std::uint32_t epochs_;
  example::Graph graph_;
  std::vector<float> sources_;
  std::vector<float> targets_;
  std::uint64_t random_ = 1;
  std::size_t next_edge_ = 0;
  std::uint32_t done_ = 0;
  double squared_error_ = 0;
  double first_error_ = 0;
  double last_error_ = 0;
};

}  // namespace

int main(int argc, char** argv) {
  return example::guarded_main(argc, argv, 2, "graph_sgd EDGE_FILE|random:NODES EPOCHS",
                               [](const auto& words) {
                                 GraphSgd task(words[0], example::whole_number(words[1], "EPOCHS"));
                                 if (millrace::harvest::run(task)) task.print_errors();
                               });
}
