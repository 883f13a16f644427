#include "schedule/batch_sizer.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace millrace::schedule {
namespace {

constexpr std::size_t kMaxRemembered = 2048;
constexpr int kMaxWindow = 1024;
// Prefill chunks larger than this keep arrivals and cancels waiting, so they are used only if they cost each
// token clearly less.
constexpr int kLargeChunkTokens = 512;
// A slow machine times only prefill chunks shorter than this, so its costs hide what each token saves in a
// longer chunk.
constexpr int kShortChunkTokens = 128;
constexpr double kTimingError = 0.02;
constexpr double kClearlyCheaper = 1.25;
constexpr double kFarDearer = 2;
// A hurried prompt may take this multiple of its time alone. The margin is small because costs are measured
// in only a second, and make small chunks look cheaper than they are.
constexpr double kHurriedSlowdown = 1.12;

// Keeps the highest `bits` bits, rounding to the nearest.
int rounded(double value, int bits) {
  const auto whole = static_cast<unsigned>(std::clamp(std::ceil(value), 0.0, 1e9));
  const int shift = static_cast<int>(std::bit_width(whole)) - bits;
  return static_cast<int>(shift <= 0 ? whole : (whole + (1U << (shift - 1))) >> shift << shift);
}

Demand rounded(Demand demand) {
  return {rounded(demand.decodes, 4), rounded(std::max(demand.context, 64), 2),
          rounded(std::max(demand.position, 128), 1)};
}

template <typename Map, typename Make>
typename Map::mapped_type remembered(Map& map, const typename Map::key_type& key, Make make) {
  if (const auto found = map.find(key); found != map.end()) return found->second;
  if (map.size() >= kMaxRemembered) map.clear();
  return map[key] = make();
}

}  // namespace

BatchSizer::BatchSizer(const Pipeline& pipeline) : pipeline_(&pipeline), largest_chunk_(kLargeChunkTokens) {
  if (pipeline.nodes.empty()) return;
  double tokens = 1e6;
  double decodes = 1e6;
  for (const Node* node : pipeline.nodes) {
    tokens = std::min(tokens, node->stage.limits.tokens / node->share);
    decodes = std::min(decodes, node->stage.limits.decodes / node->share);
    limits_.chunk_step = std::max(limits_.chunk_step, node->stage.limits.chunk_step);
  }
  limits_.tokens = static_cast<int>(std::lround(tokens));
  limits_.decodes = static_cast<int>(std::lround(decodes));
  const auto run_s = [&](int chunk) { return times({{}, 0, static_cast<double>(chunk)}).busiest_s; };
  while (2 * largest_chunk_ <= limits_.tokens &&
         2 * run_s(largest_chunk_) > kClearlyCheaper * run_s(2 * largest_chunk_))
    largest_chunk_ *= 2;
}

BatchSizer::Batch BatchSizer::part(Demand demand, double prompt_tokens, int batches_in_flight) {
  const double chunk = prompt_tokens > 0 ? std::max(1.0, prompt_tokens / batches_in_flight) : 0;
  return {demand, std::max(1.0, static_cast<double>(demand.decodes) / batches_in_flight), chunk};
}

// A stage that only some routes pass sees its share of the batch, and at least one token if it sees any.
double BatchSizer::run_s(const Node& node, const Batch& batch, double share) {
  Load load;
  load.decodes = batch.decodes > 0 ? std::max(1.0, batch.decodes * share) : 0;
  const double drafts = batch.drafts * load.decodes;
  const double chunk = batch.prompt_tokens * share;
  load.prompt_tokens = chunk + drafts;
  load.samples = load.decodes + drafts;
  load.decode_context = load.decodes * batch.demand.context;
  load.prompt_context = chunk * batch.demand.position + drafts * batch.demand.context;
  return std::max(1e-9, node.stage.seconds(load)) / node.speed;
}

BatchSizer::Times BatchSizer::times(const Batch& batch) const {
  Times times;
  const double tokens = batch.decodes * (1 + batch.drafts) + batch.prompt_tokens;
  for (const Node* node : pipeline_->nodes) {
    const double seconds = run_s(*node, batch, node->share);
    times.trip_s += node->share * seconds;
    times.busiest_s = std::max(times.busiest_s, seconds * std::min(1.0, tokens * node->share));
  }
  for (const Link* link : pipeline_->links) {
    const double seconds = link->edge.token_s * tokens * link->share;
    times.trip_s += link->share * (link->edge.latency_s + seconds);
    times.busiest_s = std::max(times.busiest_s, seconds);
  }
  return times;
}

// The inter-token latency is a soft maximum of one batch's trip and the busiest resource's time for all
// batches, because batches are never quite equal and so queue a little near the point where the two meet.
double BatchSizer::token_gap_s(const Batch& batch, int batches_in_flight) const {
  constexpr double kSharpness = 10;
  const Times t = times(batch);
  if (batches_in_flight == 1) return t.trip_s;
  const auto [low, high] = std::minmax({t.trip_s, batches_in_flight * t.busiest_s});
  return high * std::pow(1 + std::pow(low / high, kSharpness), 1 / kSharpness);
}

BatchSizer::Cut BatchSizer::best_cut(Demand demand, double prompt_tokens) const {
  const double least =
      std::max({static_cast<double>(demand.decodes) / limits_.decodes,
                (demand.decodes + prompt_tokens) / limits_.tokens, prompt_tokens / largest_chunk_, 1.0});
  const int first = static_cast<int>(std::ceil(std::min<double>(least, kMaxWindow)));
  const int last = std::clamp(demand.decodes + static_cast<int>(prompt_tokens), first, kMaxWindow);
  const auto cut = [&](int batches_in_flight) {
    return Cut{batches_in_flight,
               token_gap_s(part(demand, prompt_tokens, batches_in_flight), batches_in_flight)};
  };
  Cut best = cut(first);
  const auto consider = [&](int batches_in_flight) {
    const Cut other = cut(std::clamp(batches_in_flight, first, last));
    if (other.token_gap_s < best.token_gap_s) best = other;
    return other;
  };
  for (int batches_in_flight = 2 * first; batches_in_flight < 2 * last; batches_in_flight *= 2) {
    if (consider(batches_in_flight).token_gap_s > 1.1 * best.token_gap_s) break;
  }
  for (int step = best.batches_in_flight / 2; step >= std::max(1, best.batches_in_flight / 32); step /= 2) {
    const int centre = best.batches_in_flight;
    consider(centre - step);
    consider(centre + step);
  }
  return best;
}

// The scheduler recognises an expert model by its costs: a token takes far longer in a small prefill chunk
// than in a large one.
bool BatchSizer::has_experts(Batch batch) const {
  // Each batch is costed as if it took one route whole. Shared out among routes, a few tokens would seem
  // expensive in any model.
  const auto busiest_s = [&](int chunk) {
    batch.prompt_tokens = chunk;
    double seconds = 0;
    for (const Node* node : pipeline_->nodes)
      seconds = std::max(seconds, node->share * run_s(*node, batch, 1));
    for (const Link* link : pipeline_->links)
      seconds = std::max(seconds, link->share * link->edge.token_s * (1 + chunk));
    return seconds;
  };
  batch.decodes = 1;
  const double bare_s = busiest_s(0);
  return (busiest_s(kKvBlockTokens) - bare_s) / kKvBlockTokens >
         kFarDearer * (busiest_s(largest_chunk_) - bare_s) / largest_chunk_;
}

std::vector<int> BatchSizer::allowance(const Batch& batch) const {
  const double budget_s = 0.9 * times(batch).busiest_s;  // A branch must not become the bottleneck.
  Batch bare = batch;
  bare.prompt_tokens = 0;
  std::vector<int> tokens;
  const auto add = [&](double share, double bare_s, double full_s) {
    const double factor = std::max(1.0, (budget_s - bare_s) / std::max(1e-12, full_s - bare_s));
    tokens.push_back(static_cast<int>(std::ceil(batch.prompt_tokens * std::min(1.0, share * factor))));
  };
  for (const Node* node : pipeline_->nodes)
    add(node->share, run_s(*node, bare, node->share), run_s(*node, batch, node->share));
  for (const Link* link : pipeline_->links) {
    const double token_s = link->edge.token_s * link->share;
    add(link->share, token_s * batch.decodes, token_s * (batch.decodes + batch.prompt_tokens));
  }
  return tokens;
}

std::shared_ptr<const BatchSizes> BatchSizer::sizes(Demand demand, double prompt_tokens) {
  if (prompt_tokens == 0) demand.position = 0;
  demand = rounded(demand);
  const int prompt = rounded(prompt_tokens, 5);
  return remembered(sizes_, {demand, prompt}, [&] {
    auto sizes = std::make_shared<BatchSizes>();
    if (pipeline_->nodes.empty()) return sizes;
    const Cut cut = best_cut(demand, prompt);
    const Batch batch = part(demand, prompt, cut.batches_in_flight);
    sizes->batches_in_flight = cut.batches_in_flight;
    sizes->token_gap_s = cut.token_gap_s;
    sizes->chunk_tokens = static_cast<int>(std::ceil(batch.prompt_tokens));
    if (prompt > 0) sizes->allowance = allowance(batch);

    constexpr double kFreeShare = 0.03;
    Batch more = batch;
    more.decodes *= 2;
    const double growth = times(more).busiest_s / times(batch).busiest_s - 1;
    sizes->decode_slack = has_experts(batch) ? 1 : 1 + kFreeShare / std::max(growth, 2 * kFreeShare);

    more.decodes = std::floor(batch.decodes);
    const double fewer_s = token_gap_s(more, cut.batches_in_flight);
    ++more.decodes;
    sizes->decode_cost = token_gap_s(more, cut.batches_in_flight) / fewer_s - 1;

    more = batch;
    more.drafts = 4;
    sizes->draft_cost = (token_gap_s(more, cut.batches_in_flight) / cut.token_gap_s - 1) / more.drafts;

    constexpr double kMostDepth = 8;
    const Times trip = times(batch);
    sizes->depth = static_cast<int>(std::clamp(
        std::ceil(trip.trip_s / trip.busiest_s - 0.3) / std::max(1, demand.decodes), 1.0, kMostDepth));

    // If only some batches held two streams, those batches would set the pace of all the others. So each
    // stream gets a batch of its own.
    sizes->loose = prompt == 0 && cut.batches_in_flight < demand.decodes &&
                   demand.decodes < 2 * cut.batches_in_flight && has_experts(batch);
    if (sizes->loose) sizes->batches_in_flight = demand.decodes;
    return sizes;
  });
}

double BatchSizer::prompt_budget(Demand demand, double stretch) {
  demand = rounded(demand);
  const int tenths = rounded(stretch * 10, 4);
  return remembered(budgets_, {demand, tenths}, [&]() -> double {
    if (pipeline_->nodes.empty()) return BatchSizes().chunk_tokens;
    // Where even the smallest prefill chunks exceed the stretch, the chunks may as well be somewhat larger.
    const Cut bare = best_cut(demand, 0);
    const double limit_s =
        std::max(bare.token_gap_s * tenths / 10, 1.1 * best_cut(demand, bare.batches_in_flight).token_gap_s);
    double low = 1;
    double high = 1 << 17;
    while (high > 1.05 * low) {
      const double middle = std::sqrt(low * high);
      (best_cut(demand, middle).token_gap_s <= limit_s ? low : high) = middle;
    }
    return low;
  });
}

double BatchSizer::lone_token_s(int position) {
  const Demand demand = rounded(Demand{0, 0, position});
  return remembered(lone_tokens_s_, demand.position, [&] {
    const double chunk = std::min(largest_chunk_, limits_.tokens);
    return times({demand, 0, chunk}).busiest_s / chunk;
  });
}

double BatchSizer::hurried_budget(Demand demand, double most_stretch) {
  demand = rounded(demand);
  return remembered(hurried_budgets_, demand, [&] {
    const double token_s = kHurriedSlowdown * lone_token_s(demand.position);
    const double most = prompt_budget(demand, most_stretch);
    double tokens = kKvBlockTokens;
    while (tokens < most && best_cut(demand, tokens).token_gap_s > tokens * token_s) tokens *= 1.125;
    return std::min(tokens, most);
  });
}

std::shared_ptr<const BatchSizes> BatchSizer::large_chunk_sizes(Demand demand) {
  demand = rounded(demand);
  return remembered(large_chunk_paces_, demand, [&]() -> std::shared_ptr<const BatchSizes> {
    if (pipeline_->nodes.empty() || !has_experts({demand})) return nullptr;
    auto large = std::make_shared<BatchSizes>(*sizes(demand, 0));
    large->chunk_tokens = std::min(largest_chunk_, limits_.tokens);
    large->token_gap_s =
        token_gap_s(part(demand, large->chunk_tokens * large->batches_in_flight, large->batches_in_flight),
                    large->batches_in_flight);
    return large;
  });
}

std::shared_ptr<const BatchSizes> BatchSizer::prefill_sizes(int position, double prompt_tokens) {
  const Demand demand = rounded(Demand{0, 0, position});
  const int total = rounded(std::min(prompt_tokens, 1e5), 3);
  return remembered(sizes_, {demand, -total}, [&] {
    auto sizes = std::make_shared<BatchSizes>();
    if (pipeline_->nodes.empty()) return sizes;
    double best_s = std::numeric_limits<double>::infinity();
    for (int chunk = kKvBlockTokens; chunk <= largest_chunk_; chunk *= 2) {
      // The smaller the chunks, the more of the prompt's attention to itself goes to earlier chunks.
      const int tokens = std::min(chunk, total);
      const Demand middle{0, 0, demand.position + (std::min(total, largest_chunk_) - tokens) / 2};
      const Times t = times({middle, 0, static_cast<double>(tokens)});
      const double seconds = t.trip_s + std::max(0.0, static_cast<double>(total) / chunk - 1) * t.busiest_s;
      if (seconds > (chunk <= kShortChunkTokens ? 1 + kTimingError : 1 - kTimingError) * best_s) continue;
      best_s = std::min(best_s, seconds);
      sizes->chunk_tokens = chunk;
      sizes->token_gap_s = t.trip_s;
      sizes->batches_in_flight =
          static_cast<int>(std::min<double>(std::ceil(t.trip_s / t.busiest_s), kMaxWindow));
    }
    sizes->allowance = allowance({demand, 0, static_cast<double>(sizes->chunk_tokens)});
    return sizes;
  });
}

}  // namespace millrace::schedule
