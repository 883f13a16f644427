#include "engine/measure.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <future>
#include <numeric>
#include <ranges>
#include <tuple>

#include "base/random.h"
#include "base/system.h"
#include "cluster/footprint.h"
#include "engine/cpu/choice.h"
#include "engine/cpu/packing.h"
#include "engine/devices.h"
#include "engine/layer_samples.h"
#include "engine/runner_settings.h"
#include "engine/stand_in.h"
#include "sample/sampler.h"

namespace millrace::engine {
namespace {

// What the stand-ins may take: together about three times a large L3 cache. A GPU gets more, to hide the
// fixed cost of a batch as a real stage does.
constexpr std::int64_t kLayerBytes = 60'000'000;
constexpr std::int64_t kHeadBytes = 16'000'000;
constexpr std::int64_t kKvBytes = 26'000'000;
constexpr int kMostContext = 8192;
constexpr int kGpuFactor = 12;
constexpr int kLeastSequences = 8;
// The batches that are timed with a context. With more sequences or a shorter prompt, attention is a small
// part of the time, and its cost comes out too high.
constexpr int kContextSequences = 4;
constexpr int kContextPromptTokens = 64;
constexpr int kPretendedTokens = 512;
constexpr double kTimeSliceS = 0.003;
// As shares of the time allowed: the longest batch worth timing, and a turn of the single token.
constexpr double kLongestBatch = 1.0 / 30;
constexpr double kLongestLargeBatch = 1.0 / 4;
constexpr double kTurn = 1.0 / 16;

// The largest batches that are timed, and what the device needs before a run is typical.
struct Extent {
  int sequences;
  int head_rows;
  int prompt_tokens;
  // Runs of a batch, of which the last is timed. The first builds the graph, and CUDA captures it in the
  // second.
  int runs;
};
constexpr Extent kCpuExtent{128, 32, 512, 2};
constexpr Extent kGpuExtent{256, 256, 2048, 3};

// One kind of batch, and how long it took each time.
struct Probe {
  int sequences;
  int tokens;
  int context = 0;
  std::vector<double> layer_seconds;
  std::vector<double> head_seconds;
  bool is_warm = false;
  double spent_s = 0;
  double layer_s = 0;  // The single time that is estimated from `layer_seconds`.
};

// Sorts the samples and caps the longest. Slow batches and other programs' turns on the cores should count,
// since serving pays for them too, but one long stall among so few samples should count only in part.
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

// Sets each probe's `layer_s`. Another program slows a core for longer than a batch lasts, and a long batch
// is timed only a few times. So each compute-bound batch is read from its quickest run, and all are scaled by
// one mean slowdown. Otherwise the curve would have steps, and the scheduler would size its batches by them.
void pool_slowness(std::span<Probe* const> probes) {
  const auto quickest_s = [](const Probe* probe) { return std::ranges::min(probe->layer_seconds); };
  auto pooled = probes | std::views::filter([&](const Probe* probe) {
                  return probe->sequences * probe->tokens > 1 && quickest_s(probe) > kTimeSliceS;
                });
  double slowness = 0;
  double samples = 0;
  for (Probe* probe : probes) probe->layer_s = typical(probe->layer_seconds);
  for (const Probe* probe : pooled) {
    const auto runs = static_cast<double>(probe->layer_seconds.size());
    slowness += runs * probe->layer_s / quickest_s(probe);
    samples += runs;
  }
  for (Probe* probe : pooled) probe->layer_s = quickest_s(probe) * slowness / samples;
}

// No other program takes turns on a GPU, so there a sample far above the median is a stall that will not
// recur.
void drop_stalls(Probe* probe) {
  for (std::vector<double>* seconds : {&probe->layer_seconds, &probe->head_seconds}) {
    if (seconds->empty()) continue;
    std::ranges::sort(*seconds);
    seconds->erase(std::ranges::upper_bound(*seconds, 1.25 * (*seconds)[(seconds->size() - 1) / 2]),
                   seconds->end());
  }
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

// ggml's kernels unpack a matrix once for each batch, which costs as much as multiplying some 40 tokens.
bool uses_ggml_products(const model::Shape& shape) {
  const cpu::Kernels* kernels = cpu::chosen_kernels();
  return kernels == nullptr || kernels->multiply == nullptr ||
         std::ranges::any_of(shape.tensors, [](const model::Tensor& tensor) {
           return tensor.name.starts_with("blk.") && !cpu::format_of(static_cast<ggml_type>(tensor.type));
         });
}

int size_factor(const MeasureOptions& options) { return find_device(options.device).gpu ? kGpuFactor : 1; }

// Runs probes on a sample of the model's layers and on a stand-in head, all with random weights.
class Trial {
 public:
  Trial(const model::Shape& shape, const cluster::Footprint& model, LayerRange layers,
        const MeasureOptions& options)
      : shape_(shape), layers_(layers), held_(model.totals(layers)), device_(find_device(options.device)) {
    const int factor = size_factor(options);
    blocks_ = std::clamp<std::int64_t>(factor * kKvBytes / (held_.kv_bytes * kKvBlockTokens + 1), 32,
                                       kMostContext / kKvBlockTokens);
    sequences_ = std::clamp<std::int64_t>(factor * 4 * kLayerBytes / (held_.state_bytes + 1), kLeastSequences,
                                          std::min(extent().sequences, blocks_));
    body_.emplace(shape.outline, shape.traits,
                  runner_settings(shape, {.layers = layers_,
                                          .device = options.device,
                                          .threads = options.threads,
                                          .kv_blocks = blocks_,
                                          .kv_type = options.kv_type,
                                          .context = kMostContext,
                                          .sequences = sequences_,
                                          .working_bytes = device_.working_bytes}),
                  random_weights(shape));
    body_->touch_caches();

    const double share = std::min(1.0, 1.0 * factor * kHeadBytes / head_matrix(shape).bytes);
    head_shape_ = head_stand_in(
        shape, std::min(shape.vocabulary, (static_cast<int>(share * shape.vocabulary) / 64 + 1) * 64));
    head_.emplace(
        head_shape_.outline, head_shape_.traits,
        runner_settings(head_shape_,
                        {{0, 1}, options.device, options.threads, extent().head_rows, KvType::kF16}),
        random_weights(head_shape_));

    int widest = 0;
    for (const llama::Layer& layer : shape.traits.layers) widest = std::max(widest, layer.crossing_values());
    in_.resize(static_cast<std::size_t>(extent().prompt_tokens) * widest);
    out_.resize(in_.size());
    Random random(1);
    for (float& value : in_) value = static_cast<float>(random.uniform() - 0.5);
  }

  [[nodiscard]] bool on_gpu() const { return device_.gpu; }
  [[nodiscard]] const Extent& extent() const { return on_gpu() ? kGpuExtent : kCpuExtent; }
  [[nodiscard]] int blocks() const { return blocks_; }
  [[nodiscard]] int sequences() const { return sequences_; }
  [[nodiscard]] bool has_experts() const { return held_.expert_bytes > 0; }
  // These scale a probe's times to the model's mean layer, and to the whole head.
  [[nodiscard]] double layer_s(const Probe& probe) const { return probe.layer_s / held_.work; }
  [[nodiscard]] double context_s(const Probe& longer, const Probe& plain) const {
    const double added_s = std::max(0.0, longer.layer_s - plain.layer_s);
    return held_.attention > 1e-9 ? added_s / held_.attention : 0;
  }
  [[nodiscard]] double head_s(const Probe& probe) const {
    return typical(probe.head_seconds) * shape_.vocabulary / head_shape_.vocabulary;
  }

  void run(Probe& probe) {
    // A decode's first run makes recurrent states, which costs more than going on from them.
    const bool goes_on = held_.state_bytes > 0 && probe.tokens == 1;
    const int runs = extent().runs + (goes_on && on_gpu() ? 1 : 0);
    const int start = goes_on ? std::max(0, probe.context - (runs - 1)) : probe.context;
    for (int run = 0; run < runs; ++run) {
      const bool resumed = goes_on && run > 0;
      for (int slot = 0; slot < probe.sequences && !resumed; ++slot) {
        body_->clear(slot);
        for (int done = 0; done < start; done += kPretendedTokens)
          body_->pretend(rows_of({slot, slot + 1}, done, std::min(kPretendedTokens, start - done), false));
      }
      const auto rows = rows_of({0, probe.sequences}, start + (resumed ? run : 0), probe.tokens, false);
      const double body_s = timed(*body_, rows, layers_.begin);
      const bool samples = probe.tokens == 1 && probe.sequences <= extent().head_rows;
      const double head_s = samples ? timed_head(probe.sequences, true) : 0;
      const double rest_s = samples ? timed_head(probe.sequences, false) : 0;
      // A kernel's first use can take far longer than any later one, so it never counts.
      const bool was_warm = std::exchange(probe.is_warm, true);
      if (run + 1 < runs && (goes_on || body_s < kLongRunS || !was_warm)) continue;
      probe.layer_seconds.push_back(body_s);
      probe.spent_s += body_s;
      if (samples) probe.head_seconds.push_back(std::max(head_s - rest_s, head_s / 10));
      break;
    }
    for (int slot = 0; slot < probe.sequences; ++slot) body_->clear(slot);
  }

 private:
  // A run this long counts at once, since building its graph is negligible beside it.
  static constexpr double kLongRunS = 0.05;

  [[nodiscard]] std::vector<llama::Row> rows_of(std::pair<int, int> slots, int position, int tokens,
                                                bool logits) const {
    std::vector<llama::Row> rows;
    for (int slot = slots.first; slot < slots.second; ++slot) {
      for (int i = position; i < position + tokens; ++i)
        rows.push_back({static_cast<Token>(mix(rows.size()) % head_shape_.vocabulary), i, slot, logits});
    }
    return rows;
  }

  double timed(llama::Runner& runner, std::span<const llama::Row> rows, int layer) {
    const double start = monotonic_seconds();
    // Random weights make every token about as likely, so a draw would always need more than a GPU's
    // shortlist.
    const sample::Params sampling{.temperature = on_gpu() ? 0.0F : 1.0F};
    runner.run(rows, layer, in_, out_,
               [&](int row, const Logits& logits) { sample::choose(logits, sampling, {.position = row}); });
    return monotonic_seconds() - start;
  }

  double timed_head(int rows, bool logits) {
    for (int slot = 0; slot < rows; ++slot) head_->clear(slot);
    return timed(*head_, rows_of({0, rows}, 0, 1, logits), 0);
  }

  const model::Shape& shape_;
  LayerRange layers_;
  cluster::Totals held_;
  Device device_;
  int blocks_;
  int sequences_;
  model::Shape head_shape_;
  std::optional<llama::Runner> body_;
  std::optional<llama::Runner> head_;
  std::vector<float> in_;
  std::vector<float> out_;
};

// Interpolates linearly between the curve's points, and scales in proportion to the tokens beyond the last.
double read_curve(const std::vector<Timing>& curve, int tokens) {
  if (tokens <= 0 || curve.empty()) return 0;
  const auto above = std::ranges::lower_bound(curve, tokens, {}, &Timing::tokens);
  if (above == curve.end()) return curve.back().seconds * tokens / curve.back().tokens;
  if (above == curve.begin()) return above->seconds;
  const Timing& below = *(above - 1);
  return std::lerp(below.seconds, above->seconds,
                   static_cast<double>(tokens - below.tokens) / (above->tokens - below.tokens));
}

// Appends a point to the curve. A larger batch cannot take less time, so points that say it does are replaced
// by their mean.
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
    if (i > 0 && probes[i].layer_seconds.back() > limit_s && trial.on_gpu())
      trial.run(probes[i]);  // Time it again, in case that was a stall.
    if (i > 0 && probes[i].layer_seconds.back() > limit_s) probes.resize(i + 1);
  }
}

// Interleaves the probes, so that a slow moment cannot spoil every sample of one. A single token, which is
// bound by memory, has every fourth turn by the clock: processes that measure at once then compete for memory
// as a group's members do.
void run_in_turns(Trial& trial, std::span<Probe* const> probes, double seconds, double deadline) {
  const auto samples = [](const Probe* probe) { return probe->layer_seconds.size(); };
  const auto enough = static_cast<std::size_t>(std::max(2.0, 9 * seconds));
  while (monotonic_seconds() < deadline + seconds) {
    const double now = monotonic_seconds();
    if (samples(std::ranges::min(probes, {}, samples)) >= (now < deadline ? enough : 2)) break;
    const bool small_turn = std::fmod(now / (kTurn * seconds), 4) < 1;
    trial.run(*std::ranges::min(probes, {}, [&](const Probe* probe) {
      const bool small = probe->sequences * probe->tokens == 1;
      return std::tuple(small != small_turn, samples(probe) >= enough, samples(probe) >= 2, probe->spent_s);
    }));
  }
}

Costs costs_of(Trial& trial, const model::Shape& shape, const MeasureOptions& options) {
  const double deadline = monotonic_seconds() + options.seconds;
  const int room = std::min({trial.blocks() * kKvBlockTokens, shape.context, trial.extent().prompt_tokens});

  std::vector<Probe> decodes;
  for (const int sequences : {1, 4, 8, 16, 32, 64, 128, 256}) {
    if (sequences <= trial.sequences()) decodes.push_back({sequences, 1});
  }
  std::vector<Probe> prompts;
  for (const int tokens : {8, 16, 32, 64, 128, 256, 512, 1024, 2048}) {
    if (tokens <= room) prompts.push_back({1, tokens});
  }
  // Where a token's cost keeps falling, only timing large batches shows the scheduler what they save.
  const auto longest_s = [&](bool keeps_falling) {
    return (keeps_falling ? kLongestLargeBatch : kLongestBatch) * options.seconds;
  };
  run_while_quick(trial, decodes, longest_s(trial.has_experts()));
  run_while_quick(trial, prompts, longest_s(trial.has_experts() || uses_ggml_products(shape)));

  // The cost of context is the difference from the same batch without any.
  const auto with_context = [&](const Probe& plain) {
    const int context =
        std::min(trial.blocks() / plain.sequences * kKvBlockTokens, shape.context) - plain.tokens;
    return Probe{plain.sequences, plain.tokens, context};
  };
  const Probe& short_decode =
      *(std::ranges::upper_bound(decodes, kContextSequences, {}, &Probe::sequences) - 1);
  const int prompt_tokens = std::clamp(room / 4, 8, kContextPromptTokens);
  const Probe& short_prompt =
      prompts.empty() ? decodes[0]
                      : *(std::ranges::upper_bound(prompts, prompt_tokens, {}, &Probe::tokens) - 1);
  std::vector<Probe> long_probes{with_context(short_decode), with_context(short_prompt)};
  run_while_quick(trial, long_probes, 0);

  std::vector<Probe*> all;
  for (auto* probes : {&decodes, &prompts, &long_probes}) {
    for (Probe& probe : *probes) all.push_back(&probe);
  }
  run_in_turns(trial, all, options.seconds, deadline);
  if (trial.on_gpu()) std::ranges::for_each(all, drop_stalls);
  pool_slowness(all);

  Costs costs{.jitter = jitter_of(decodes)};
  for (const Probe& probe : decodes) {
    add_point(costs.decode, probe.sequences, trial.layer_s(probe));
    if (!probe.head_seconds.empty()) add_point(costs.head, probe.sequences, trial.head_s(probe));
  }
  costs.prompt.push_back(costs.decode[0]);
  for (const Probe& probe : prompts) add_point(costs.prompt, probe.tokens, trial.layer_s(probe));
  const auto per_cached_token = [&](const Probe& longer, const Probe& plain) {
    return trial.context_s(longer, plain) / std::max(1, longer.sequences * longer.tokens * longer.context);
  };
  costs.decode_context_s = per_cached_token(long_probes[0], short_decode);
  costs.prompt_context_s = per_cached_token(long_probes[1], short_prompt);
  return costs;
}

// Moves `mean` towards `curve` by the fraction `share`, at the points of whichever has more.
void blend(std::vector<Timing>& mean, const std::vector<Timing>& curve, double share) {
  std::vector<Timing> blended = mean.size() < curve.size() ? curve : mean;
  for (Timing& point : blended)
    point.seconds = std::lerp(read_curve(mean, point.tokens), read_curve(curve, point.tokens), share);
  mean = blended;
}

}  // namespace

Costs measure(const model::Shape& shape, const MeasureOptions& options) {
  const cluster::Footprint model = cluster::footprint_of(shape, options.kv_type, kMostContext);
  Costs mean;
  LayerSample timed;
  for (const LayerSample& sample : choose_samples(shape, model, size_factor(options) * kLayerBytes)) {
    Trial trial(shape, model, sample.layers, options);
    const Costs costs = costs_of(trial, shape, options);
    const double share = sample.work / (timed.work += sample.work);
    for (const auto curve : {&Costs::decode, &Costs::prompt, &Costs::head})
      blend(mean.*curve, costs.*curve, share);
    mean.jitter = std::lerp(mean.jitter, costs.jitter, share);
    const double context_share = sample.attention / std::max(1e-9, timed.attention += sample.attention);
    for (const auto cost : {&Costs::decode_context_s, &Costs::prompt_context_s})
      mean.*cost = std::lerp(mean.*cost, costs.*cost, context_share);
  }
  return mean;
}

double measure_main_memory(int threads) {
  constexpr std::size_t kBytes = 256 << 20;
  const std::vector<char> ones(kBytes, 1);
  const std::size_t share = kBytes / threads;
  double best_s = std::numeric_limits<double>::infinity();
  for (int round = 0; round < 3; ++round) {
    const double start = monotonic_seconds();
    std::vector<std::future<const void*>> searches;
    searches.reserve(threads);
    for (int i = 0; i < threads; ++i)
      searches.push_back(
          std::async(std::launch::async, [&, i] { return std::memchr(&ones[i * share], 0, share); }));
    searches.clear();
    best_s = std::min(best_s, monotonic_seconds() - start);
  }
  return kBytes / best_s;
}

double head_seconds(const Costs& costs, int rows) { return read_curve(costs.head, rows); }

}  // namespace millrace::engine
