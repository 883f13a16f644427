#include <algorithm>
#include <cmath>

#include "plan/methods.h"
#include "plan/starts.h"

namespace millrace::plan {
namespace {

constexpr std::size_t kMostReplicas = 8;
constexpr std::size_t kMostCandidates = 24;
constexpr int kIdleRounds = 10;
constexpr int kSpares = 0;

class PipelineSearch {
 public:
  PipelineSearch(const Costs& costs, const Options& options)
      : costs_(costs),
        options_(options),
        many_(options.objective != Objective::kLatency && !options.one_pipeline),
        deadline_(options.time_limit_s),
        random_(options.seed),
        judge_(costs, options) {}

  std::vector<Layout> run() {
    const std::vector<Arrangement> starts = starting_points(costs_, options_, deadline_);
    if (starts.empty()) return {};
    keep(starts[0]);
    const long longest = 200L * costs_.machines() * std::min(costs_.machines(), 30);
    long steps = 100L * costs_.machines();
    for (std::size_t round = 0, idle = 0; idle < kIdleRounds && !deadline_.passed(); ++round) {
      const double before = found_[0].score();
      // Every third round goes on from the best so far; the others try another start.
      keep(anneal(
          round % 3 == 2 ? found_[0] : starts[(round - round / 3) % std::min<std::size_t>(starts.size(), 5)],
          steps));
      idle = found_[0].score() > before * 1.001 || steps < longest ? 0 : idle + 1;
      steps = std::min(longest, steps * 2);
    }
    std::vector<Layout> layouts;
    layouts.reserve(found_.size());
    for (const Arrangement& arrangement : found_) layouts.push_back(arrangement.layout(costs_.machines()));
    return layouts;
  }

 private:
  std::size_t below(std::size_t bound) { return random_.below(bound); }
  bool chance(double probability) { return random_.uniform() < probability; }

  // Arrangements with the same score nearly always differ only in which of two like machines is where.
  void keep(const Arrangement& arrangement) {
    const auto same = [&](const Arrangement& other) {
      return std::abs(other.score() / arrangement.score() - 1) < 1e-9;
    };
    if (std::ranges::any_of(found_, same)) return;
    found_.insert(std::ranges::upper_bound(found_, arrangement.score(), std::greater{}, &Arrangement::score),
                  arrangement);
    if (found_.size() > kMostCandidates) found_.pop_back();
  }

  Arrangement anneal(Arrangement state, long steps) {
    Arrangement best = state;
    double best_score = state.score();
    for (Cooling cooling(steps, 0.02, 0.0005, deadline_); cooling.step();) {
      if (!try_move(state, cooling) || state.score() <= best_score * (1 + 1e-9)) continue;
      best = state;
      best_score = state.score();
    }
    return best;
  }

  // Changes copies of one or two pipelines, and puts them back if the change is accepted.
  bool try_move(Arrangement& state, const Cooling& cooling) {
    std::vector<Pipeline>& pipelines = state.pipelines;
    const std::size_t from =
        pipelines[kSpares].stages.empty() ? 1 + below(pipelines.size() - 1) : below(pipelines.size());
    const std::size_t to = chance(0.6) && from != kSpares ? from : below(pipelines.size() + (many_ ? 1 : 0));
    if (from == kSpares && to == kSpares) return false;
    const bool is_new = to == pipelines.size();
    source_ = pipelines[from];
    double before = source_.score;
    if (from == to) {
      if (!change_within(source_)) return false;
    } else {
      target_ = is_new ? Pipeline{.requests = pipelines.back().requests} : pipelines[to];
      before += target_.score;
      if (!change_between(source_, target_, to == kSpares)) return false;
      if (from != kSpares &&
          (source_.stages.empty() ? to == kSpares && pipelines.size() == 2 : !settle(source_)))
        return false;
      if (to != kSpares && !settle(target_)) return false;
      if (source_.stages.empty()) source_.score = 0;
    }
    const double after = source_.score + (from == to ? 0 : target_.score);
    if (!cooling.accepts((after - before) * (pipelines.size() - 1) / state.score(), random_)) return false;
    std::swap(pipelines[from], source_);
    if (is_new) pipelines.emplace_back();
    if (from != to) std::swap(pipelines[to], target_);
    if (from != kSpares && pipelines[from].stages.empty()) pipelines.erase(pipelines.begin() + from);
    return true;
  }

  // Splits the layers again, from where they are or from nothing, for about as many requests as before.
  bool settle(Pipeline& pipeline) {
    if (chance(0.4)) {
      for (Replicas& stage : pipeline.stages) stage.layers = 1;
    }
    const double spread = chance(0.3) ? 3 : 0.5;
    return judge_.balance(pipeline, pipeline.requests * std::exp(spread * (random_.uniform() - 0.6))) &&
           rescore(pipeline);
  }

  bool rescore(Pipeline& pipeline) {
    judge_.score(pipeline);
    return pipeline.score > 0;
  }

  bool change_within(Pipeline& pipeline) {
    std::vector<Replicas>& stages = pipeline.stages;
    const std::size_t a = below(stages.size());
    const std::size_t b = below(stages.size());
    const auto low = stages.begin() + std::min(a, b);
    const auto high = stages.begin() + std::max(a, b) + 1;
    const std::size_t move = below(10);
    if (move < 3) {
      return a != b && judge_.shift(pipeline, a, b) && rescore(pipeline);
    }
    if (move < 6) {
      if (move == 3) std::reverse(low, high);
      if (move == 4) std::rotate(low, low + below(high - low), high);
      if (move == 5) std::swap(stages[a], stages[b]);
      return rescore(pipeline) || settle(pipeline);
    }
    if (move == 6) std::swap(any_machine(pipeline), any_machine(pipeline));
    if (move > 7 && stages.size() + stages[0].machines.size() > 2) give(pipeline, take(pipeline), false);
    return settle(pipeline);
  }

  bool change_between(Pipeline& source, Pipeline& target, bool to_spares) {
    if (!target.stages.empty() && (options_.one_pipeline || chance(0.35))) {
      std::swap(any_machine(source), any_machine(target));
    } else if (options_.one_pipeline) {
      return false;
    } else if (!target.stages.empty() ? chance(0.8) : chance(0.2)) {
      give(target, take(source), to_spares);
    } else {
      move_many(source, target, to_spares);
    }
    return true;
  }

  // Moves all the stages, those of one kind, every other one, or a run of them.
  void move_many(Pipeline& source, Pipeline& target, bool to_spares) {
    const std::size_t rule = below(4);
    const int kind = costs_.kind(any_machine(source));
    const std::size_t begin = below(source.stages.size());
    const std::size_t end = begin + 1 + below(source.stages.size() - begin);
    std::vector<Replicas> kept;
    auto place = target.stages.begin() + below(target.stages.size() + 1);
    for (std::size_t i = 0; i < source.stages.size(); ++i) {
      Replicas& stage = source.stages[i];
      const bool moves = rule == 0 || (rule == 1 && costs_.kind(stage.machines[0]) == kind) ||
                         (rule == 2 && i % 2 == 0) || (rule == 3 && begin <= i && i < end);
      if (!moves) {
        kept.push_back(std::move(stage));
      } else if (to_spares) {
        for (const int machine : stage.machines) give(target, machine, true);
      } else {
        place = target.stages.insert(place, std::move(stage)) + 1;
      }
    }
    source.stages = std::move(kept);
  }

  int& any_machine(Pipeline& pipeline) {
    std::vector<int>& machines = pipeline.stages[below(pipeline.stages.size())].machines;
    return machines[below(machines.size())];
  }

  int take(Pipeline& pipeline) {
    const auto stage = pipeline.stages.begin() + below(pipeline.stages.size());
    std::swap(stage->machines[below(stage->machines.size())], stage->machines.back());
    const int machine = stage->machines.back();
    stage->machines.pop_back();
    if (stage->machines.empty()) pipeline.stages.erase(stage);
    return machine;
  }

  // Makes the machine a replica of some stage, or a stage of its own.
  void give(Pipeline& pipeline, int machine, bool to_spares) {
    std::vector<Replicas>& stages = pipeline.stages;
    if (many_ && !to_spares && stages.size() > 1 && chance(0.5)) {
      Replicas& stage = stages[below(stages.size())];
      if (stage.machines.size() < kMostReplicas) {
        stage.machines.push_back(machine);
        stage.layers = std::min(stage.layers + static_cast<int>(below(3)), costs_.layers() - 1);
        return;
      }
    }
    const int layers = 1 + static_cast<int>(below(costs_.max_layers(machine)));
    stages.insert(stages.begin() + below(stages.size() + 1), {{machine}, layers});
  }

  const Costs& costs_;
  const Options& options_;
  bool many_;  // There may be several pipelines, and replicas.
  Deadline deadline_;
  Random random_;
  PipelineJudge judge_;
  Pipeline source_;
  Pipeline target_;
  std::vector<Arrangement> found_;  // Best first.
};

}  // namespace

std::vector<Layout> search_pipelines(const Costs& costs, const Options& options) {
  return PipelineSearch(costs, options).run();
}

}  // namespace millrace::plan
