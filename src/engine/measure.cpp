#include "engine/measure.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <tuple>

#include "base/random.h"
#include "base/system.h"
#include "engine/devices.h"
#include "engine/stage.h"
#include "engine/stand_in.h"
#include "model/model_file.h"
#include "sample/sampler.h"

namespace millrace::engine {
namespace {

// What the stand-ins may take: together about three times a large L3 cache. A GPU gets more, to hide the
// fixed cost of a batch as a real stage does.
constexpr std::int64_t kLayerBytes = 60'000'000;
constexpr std::int64_t kHeadBytes = 16'000'000;
constexpr std::int64_t kKvBytes = 26'000'000;
constexpr int kGpuFactor = 12;
constexpr int kContextSequences = 8;
constexpr int kMostSmallTokens = 8;  // Up to here a batch is bound by memory, not by arithmetic.
constexpr double kTimeSliceS = 0.003;
// As shares of the time allowed: the longest batch worth timing, and a turn of the small batches or the
// large.
constexpr double kLongestBatch = 1.0 / 30;
constexpr double kTurn = 1.0 / 10;

// One kind of batch, and how long it took each time.
struct Probe {
  int sequences;
  int tokens;
  int context = 0;
  std::vector<double> layer_seconds;
  std::vector<double> head_seconds;
  double spent_s = 0;
};

// Serving pays for slow batches too, and for other programs' turns on its cores; but one long stall among so
// few samples counts only in part.
std::vector<double> capped(std::vector<double> seconds) {
  std::ranges::sort(seconds);
  const double most_s = 2 * seconds[(seconds.size() - 1) / 2] + kTimeSliceS;
  for (double& sample_s : seconds) sample_s = std::min(sample_s, most_s);
  return seconds;
}

double typical(const std::vector<double>& seconds) {
  const std::vector<double> samples = capped(seconds);
  return std::accumulate(samples.begin(), samples.end(), 0.0) / samples.size();
}

double jitter_of(const std::vector<Probe>& probes) {
  double squares = 0;
  std::size_t freedom = 0;
  for (const Probe& probe : probes) {
    const double mean_s = typical(probe.layer_seconds);
    for (const double sample_s : capped(probe.layer_seconds)) squares += std::pow(sample_s / mean_s - 1, 2);
    freedom += probe.layer_seconds.size() - 1;
  }
  return std::sqrt(squares / std::max<std::size_t>(1, freedom));
}

class Trial {
 public:
  Trial(const model::Shape& shape, const MeasureOptions& options) : shape_(shape) {
    const int factor = find_device(options.device).gpu ? kGpuFactor : 1;
    const std::int64_t layer_bytes = std::max<std::int64_t>(1, shape.layer_bytes[shape.layers / 2]);
    layers_ = std::clamp<std::int64_t>(factor * kLayerBytes / layer_bytes, 1, std::min(shape.layers, 64));
    const double head_bytes = shape.tied_head ? shape.embedding_bytes : shape.head_bytes;
    vocabulary_ = std::min(1.0, factor * kHeadBytes / head_bytes) * shape.vocabulary;
    vocabulary_ = std::min(shape.vocabulary, (vocabulary_ / 64 + 1) * 64);
    blocks_ = std::clamp<std::int64_t>(factor * kKvBytes / (kv_block_bytes(shape, options.kv_type) * layers_),
                                       32, 512);
    stage_.emplace(stand_in_weights(shape, layers_, vocabulary_),
                   Options{{0, layers_}, options.device, options.threads, blocks_, options.kv_type});

    Random random(1);
    tokens_.resize(max_batch_tokens(shape));
    for (Token& token : tokens_) token = static_cast<Token>(random.below(vocabulary_));
    hidden_.resize(kMostHeadRows * shape.width);
    for (float& value : hidden_) value = static_cast<float>(random.uniform() - 0.5);
  }

  static constexpr int kMostHeadRows = 32;

  [[nodiscard]] int blocks() const { return blocks_; }
  // For one layer, and for the whole head.
  [[nodiscard]] double layer_s(const Probe& probe) const { return typical(probe.layer_seconds) / layers_; }
  [[nodiscard]] double head_s(const Probe& probe) const {
    return typical(probe.head_seconds) * shape_.vocabulary / vocabulary_;
  }

  void run(Probe& probe) {
    std::vector<Entry> batch;
    for (int i = 0; i < probe.sequences; ++i) {
      const SequenceId sequence = i;
      for (int done = 0; done < probe.context; done = stage_->length(sequence)) {
        const auto ids =
            std::span(tokens_).first(std::min<std::size_t>(tokens_.size(), probe.context - done));
        stage_->grow_without_computing({sequence, done, static_cast<int>(ids.size()), 0, ids});
      }
      batch.push_back(
          {sequence, probe.context, probe.tokens, 0, std::span(tokens_).subspan(i, probe.tokens)});
    }
    // Whatever was just written leaves the caches, and the graph is built, as between a real stage's batches.
    if (probe.context > 0 || probe.layer_seconds.empty()) stage_->run(batch, {});

    const double start = monotonic_seconds();
    stage_->run(batch, {});
    const double middle = monotonic_seconds();
    probe.layer_seconds.push_back(middle - start);
    probe.spent_s += middle - start;
    if (probe.tokens == 1 && probe.sequences <= kMostHeadRows) {
      stage_->run_head(
          std::span(hidden_).first(probe.sequences * shape_.width),
          [](int row, std::span<float> logits) { sample::choose(logits, {}, {.position = row}); });
      probe.head_seconds.push_back(monotonic_seconds() - middle);
    }
    for (const Entry& entry : batch) stage_->release(entry.sequence);
  }

  double embedding_seconds() {
    const double start = monotonic_seconds();
    std::vector<float> row(shape_.width);
    for (const Token token : tokens_) stage_->weights().embed(token, 0, row);
    return (monotonic_seconds() - start) / tokens_.size();
  }

 private:
  const model::Shape& shape_;
  int layers_;
  int vocabulary_;
  int blocks_;
  std::optional<Stage> stage_;
  std::vector<Token> tokens_;
  std::vector<float> hidden_;
};

// Straight lines between the points, and in proportion beyond the last.
double read_curve(const std::vector<Timing>& curve, int tokens) {
  if (tokens <= 0 || curve.empty()) return 0;
  const auto above = std::ranges::lower_bound(curve, tokens, {}, &Timing::tokens);
  if (above == curve.end()) return curve.back().seconds * tokens / curve.back().tokens;
  if (above == curve.begin()) return above->seconds;
  const Timing& below = *(above - 1);
  return std::lerp(below.seconds, above->seconds,
                   static_cast<double>(tokens - below.tokens) / (above->tokens - below.tokens));
}

// A larger batch cannot take less time, so points that say it does give way to their mean.
void add_point(std::vector<Timing>& curve, int tokens, double seconds) {
  curve.push_back({tokens, seconds});
  auto first = curve.end() - 1;
  double total_s = seconds;
  const auto mean_s = [&] { return total_s / static_cast<double>(curve.end() - first); };
  while (first != curve.begin() && (first - 1)->seconds > mean_s()) total_s += (--first)->seconds;
  for (Timing& point : std::span(first, curve.end())) point.seconds = mean_s();
}

// Runs each probe once, in order, leaving out the rest once one takes longer than `limit_s`. Two always run.
void run_while_quick(Trial& trial, std::vector<Probe>& probes, double limit_s) {
  for (std::size_t i = 0; i < probes.size(); ++i) {
    trial.run(probes[i]);
    if (i > 0 && probes[i].layer_seconds.back() > limit_s) probes.resize(i + 1);
  }
}

// Interleaves the probes, so that a slow moment cannot spoil every sample of one. Small and large batches
// take turns by the clock: processes that measure at once then compete for memory as they would in one
// pipeline.
void run_in_turns(Trial& trial, std::span<Probe* const> probes, double seconds, double deadline) {
  const auto samples = [](const Probe* probe) { return probe->layer_seconds.size(); };
  const auto enough = static_cast<std::size_t>(std::max(2.0, 9 * seconds));
  while (monotonic_seconds() < deadline + seconds) {
    const double now = monotonic_seconds();
    if (samples(std::ranges::min(probes, {}, samples)) >= (now < deadline ? enough : 2)) break;
    const bool small_turn = std::fmod(now / (kTurn * seconds), 2) < 1;
    trial.run(*std::ranges::min(probes, {}, [&](const Probe* probe) {
      const bool small = probe->sequences * probe->tokens <= kMostSmallTokens;
      return std::tuple(small != small_turn, samples(probe) >= enough, samples(probe) >= 2, probe->spent_s);
    }));
  }
}

}  // namespace

Costs measure(const model::ModelFile& model, const MeasureOptions& options) {
  return measure(model.shape(), options);
}

Costs measure(const model::Shape& shape, const MeasureOptions& options) {
  const double deadline = monotonic_seconds() + options.seconds;
  Trial trial(shape, options);
  const int room = std::min({trial.blocks() * kKvBlockTokens, shape.context, max_batch_tokens(shape) / 2});

  std::vector<Probe> decodes;
  for (const int sequences : {1, 4, 8, 16, 32, 64, 128}) {
    if (sequences <= trial.blocks()) decodes.push_back({sequences, 1});
  }
  std::vector<Probe> prompts;
  for (const int tokens : {8, 16, 32, 64, 128, 256}) {
    if (tokens <= room) prompts.push_back({1, tokens});
  }
  run_while_quick(trial, decodes, kLongestBatch * options.seconds);
  run_while_quick(trial, prompts, kLongestBatch * options.seconds);

  // The cost of context is the difference from the same batch without any.
  const auto with_context = [&](const Probe& plain) {
    const int context =
        std::min(trial.blocks() / plain.sequences * kKvBlockTokens, shape.context) - plain.tokens;
    return Probe{plain.sequences, plain.tokens, context};
  };
  const Probe& short_decode =
      *(std::ranges::upper_bound(decodes, kContextSequences, {}, &Probe::sequences) - 1);
  const Probe& short_prompt =
      prompts.empty() ? decodes[0] : prompts[std::min<std::size_t>(1, prompts.size() - 1)];
  std::vector<Probe> long_probes{with_context(short_decode), with_context(short_prompt)};
  run_while_quick(trial, long_probes, 0);

  std::vector<Probe*> all;
  for (auto* probes : {&decodes, &prompts, &long_probes}) {
    for (Probe& probe : *probes) all.push_back(&probe);
  }
  run_in_turns(trial, all, options.seconds, deadline);

  Costs costs{.embedding_s = trial.embedding_seconds(), .jitter = jitter_of(decodes)};
  for (const Probe& probe : decodes) {
    add_point(costs.decode, probe.sequences, trial.layer_s(probe));
    if (!probe.head_seconds.empty()) add_point(costs.head, probe.sequences, trial.head_s(probe));
  }
  costs.prompt.push_back(costs.decode[0]);
  for (const Probe& probe : prompts) add_point(costs.prompt, probe.tokens, trial.layer_s(probe));
  const auto per_cached_token = [&](const Probe& longer, const Probe& plain) {
    return std::max(0.0, trial.layer_s(longer) - trial.layer_s(plain)) /
           std::max(1, longer.sequences * longer.tokens * longer.context);
  };
  costs.decode_context_s = per_cached_token(long_probes[0], short_decode);
  costs.prompt_context_s = per_cached_token(long_probes[1], short_prompt);
  return costs;
}

// The weights are read once for both kinds of token, so a mixed batch lies between the two curves.
double layer_seconds(const Costs& costs, const BatchLoad& load) {
  const int tokens = load.decode_tokens + load.prompt_tokens;
  if (tokens == 0) return 0;
  return std::lerp(read_curve(costs.decode, tokens), read_curve(costs.prompt, tokens),
                   static_cast<double>(load.prompt_tokens) / tokens) +
         load.decode_context * costs.decode_context_s + load.prompt_context * costs.prompt_context_s;
}

double head_seconds(const Costs& costs, int rows) { return read_curve(costs.head, rows); }

}  // namespace millrace::engine
