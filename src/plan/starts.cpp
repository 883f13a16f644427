#include "plan/starts.h"

#include <algorithm>
#include <map>

#include "plan/fit.h"
#include "plan/stages.h"

namespace millrace::plan {
namespace {

using Chain = std::vector<int>;

class Starts {
 public:
  Starts(const Costs& costs, const Options& options)
      : costs_(costs), options_(options), judge_(costs, options) {
    for (int i = 0; i < costs.machines(); ++i) {
      if (costs.max_layers(i) > 0) usable_.push_back(i);
    }
  }

  std::vector<Arrangement> make(const Deadline& deadline) {
    add_current();
    add_chains({roomiest_chain(costs_.problem())});
    const Chain tour = nearest_neighbour_tour();
    add_chains({tour});
    if (options_.objective == Objective::kLatency) {
      add_fastest_few();
    } else if (!options_.one_pipeline) {
      add_chain_per_kind(tour);
      const int size = static_cast<int>(tour.size());
      for (int count = size; count > 1 && !deadline.passed(); count = count * 6 / 7) {
        std::vector<Chain> dealt(count);
        std::vector<Chain> cut(count);
        for (int i = 0; i < size; ++i) {
          dealt[i % count].push_back(tour[i]);
          cut[i * count / size].push_back(tour[i]);
        }
        add_chains(dealt);
        add_chains(cut);
      }
    }
    std::ranges::stable_sort(starts_, std::greater{}, &Arrangement::score);
    return std::move(starts_);
  }

 private:
  // Keeps machines that are close to each other together.
  [[nodiscard]] Chain nearest_neighbour_tour() const {
    constexpr double kTokensInBatch = 100;
    Chain tour = usable_;
    for (std::size_t i = 0; i < tour.size(); ++i) {
      const int from = i == 0 ? cluster::kCoordinator : tour[i - 1];
      const auto distance_s = [&](int to) {
        return costs_.problem().cluster.link(from, to).latency_s +
               kTokensInBatch / (costs_.link_capacity(from, to) + 1e-9);
      };
      const auto nearest = std::ranges::min_element(tour.begin() + i, tour.end(), {}, distance_s);
      std::rotate(tour.begin() + i, nearest, nearest + 1);
    }
    return tour;
  }

  void add_chain_per_kind(const Chain& tour) {
    std::map<int, Chain> by_kind;
    for (const int machine : tour) by_kind[costs_.kind(machine)].push_back(machine);
    std::vector<Chain> chains;
    chains.reserve(by_kind.size());
    for (const auto& entry : by_kind) chains.push_back(entry.second);
    add_chains(chains);
  }

  void add_fastest_few() {
    for (const int machine : usable_) {
      if (costs_.max_layers(machine) == costs_.layers()) add_chains({{machine}});
    }
    Chain fastest = usable_;
    std::ranges::stable_sort(fastest, {}, [&](int machine) {
      const auto& profile = costs_.problem().cluster.machine(machine).profile;
      return profile ? profile->decode.at(2) : 1e9;
    });
    const std::size_t before = starts_.size();
    for (auto end = fastest.begin(); end != fastest.end() && starts_.size() < before + 2;) {
      add_chains({Chain(fastest.begin(), ++end)});
    }
  }

  void add_current() {
    std::vector<Pipeline> pipelines;
    for (std::vector<int>& members : pipelines_of(options_.current)) {
      std::erase_if(members, [&](int machine) { return costs_.max_layers(machine) == 0; });
      pipelines.push_back({.stages = stages_of(options_.current, members)});
    }
    const auto replicated = [](const Replicas& stage) { return stage.machines.size() > 1; };
    const bool single = options_.one_pipeline || options_.objective == Objective::kLatency;
    if (single && (pipelines.size() != 1 || std::ranges::any_of(pipelines[0].stages, replicated))) return;
    add(pipelines);
  }

  void add_chains(const std::vector<Chain>& chains) {
    std::vector<Pipeline> pipelines;
    for (const Chain& chain : chains) {
      Pipeline& pipeline = pipelines.emplace_back();
      for (const int machine : chain) {
        if (pipeline.stages.size() + 1 < costs_.problem().model.cuts().size())
          pipeline.stages.push_back({{machine}, 1});
      }
    }
    add(pipelines);
  }

  // Tries the split for several amounts of KV room.
  Pipeline best_split(const Pipeline& given) {
    Pipeline best = given;
    best.score = 0;
    if (!given.stages.empty() && !costs_.problem().model.is_uniform()) judge_.score(best);
    for (int requests = 1; requests < 100'000; requests *= 2) {
      Pipeline trial = given;
      if (!judge_.balance(trial, requests)) break;
      judge_.score(trial);
      if (trial.score > best.score) best = trial;
      if (trial.requests < requests) break;
    }
    return best;
  }

  void add(const std::vector<Pipeline>& pipelines) {
    Arrangement start;
    std::vector<bool> used(costs_.machines());
    for (const Pipeline& given : pipelines) {
      Pipeline pipeline = best_split(given);
      if (pipeline.score == 0) continue;
      for (const Replicas& stage : pipeline.stages) {
        for (const int machine : stage.machines) used[machine] = true;
      }
      start.pipelines.push_back(std::move(pipeline));
    }
    for (const int machine : usable_) {
      if (!used[machine]) start.pipelines[0].stages.push_back({{machine}, 1});
    }
    if (start.pipelines.size() == 1) return;
    if (options_.one_pipeline) take_in_spares(start);
    starts_.push_back(std::move(start));
  }

  // Puts each spare machine at the best place in the one pipeline, if it has any.
  void take_in_spares(Arrangement& start) {
    std::erase_if(start.pipelines[0].stages, [&](const Replicas& spare) {
      Pipeline best;
      for (std::size_t place = 0; place <= start.pipelines[1].stages.size(); ++place) {
        Pipeline trial = start.pipelines[1];
        trial.stages.insert(trial.stages.begin() + place, spare);
        trial = best_split(trial);
        if (trial.score > best.score) best = trial;
      }
      if (best.score > 0) start.pipelines[1] = best;
      return best.score > 0;
    });
    // An arrangement that leaves out more machines never wins, however fast it is.
    const auto spares = [](const Arrangement& other) { return other.pipelines[0].stages.size(); };
    std::erase_if(starts_, [&](const Arrangement& other) { return spares(other) > spares(start); });
    if (!starts_.empty() && spares(start) > spares(starts_[0])) start = starts_[0];
  }

  const Costs& costs_;
  const Options& options_;
  PipelineJudge judge_;
  Chain usable_;
  std::vector<Arrangement> starts_;
};

}  // namespace

double Arrangement::score() const {
  double total = 0;
  for (const Pipeline& pipeline : pipelines) total += pipeline.score;
  return total;
}

Layout Arrangement::layout(int machines) const {
  Layout layout(machines);
  for (int p = 1; p < std::ssize(pipelines); ++p) {
    LayerRange range;
    for (const Replicas& stage : pipelines[p].stages) {
      range = {range.end, range.end + stage.layers};
      for (const int machine : stage.machines) layout[machine] = {range, p - 1};
    }
  }
  return layout;
}

std::vector<Arrangement> starting_points(const Costs& costs, const Options& options,
                                         const Deadline& deadline) {
  return Starts(costs, options).make(deadline);
}

}  // namespace millrace::plan
