#include "sample/sampler.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <optional>
#include <utility>

#include "base/error.h"
#include "base/random.h"

// The passes over the whole vocabulary are plain loops, compiled once for each vector width.
#if defined(__x86_64__) && defined(__linux__) && !defined(__SANITIZE_THREAD__) && !defined(__clang__)
#define VECTORISED __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define VECTORISED
#endif

namespace millrace::sample {
namespace {

constexpr float kBanned = -std::numeric_limits<float>::infinity();
constexpr float kGreedyTemperature = 1e-6F;
// Each pass over the vocabulary keeps one figure for each chunk of it, so that later passes skip most chunks.
constexpr std::size_t kChunk = 512;
constexpr std::size_t kSmallChunk = 64;

// NaNs are passed over.
VECTORISED float largest(const float* values, std::size_t count) {
  float best = kBanned;
#pragma omp simd reduction(max : best)
  for (std::size_t i = 0; i < count; ++i) best = values[i] > best ? values[i] : best;
  return best;
}

// e^x for x <= 0, to a relative 2e-7; 0 below -80 and for NaN.
inline float exp_nonpositive(float x) {
  const bool vanishes = !(x > -80.0F);
  x = vanishes ? 0.0F : x;
  const int n = static_cast<int>(x * 1.44269504F - 0.5F);
  const float r = (x - static_cast<float>(n) * 0.693359375F) + static_cast<float>(n) * 2.12194440e-4F;
  const float series =
      1 + r * (1 + r * (0.5F + r * (1.0F / 6 + r * (1.0F / 24 + r * (1.0F / 120 + r * (1.0F / 720))))));
  return vanishes ? 0.0F : series * std::bit_cast<float>((n + 127) << 23);
}

// Writes e^((logit - top) * scale), or 0 where that is below `floor`, and returns their sum.
VECTORISED float exponentiate(const float* logits, float* weights, std::size_t count, float top, float scale,
                              float floor) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (std::size_t i = 0; i < count; ++i) {
    const float weight = exp_nonpositive((logits[i] - top) * scale);
    weights[i] = weight < floor ? 0.0F : weight;
    sum += weights[i];
  }
  return sum;
}

// Zeroes what is below `floor`, and returns the sum of the rest.
VECTORISED float keep_at_least(float* values, std::size_t count, float floor) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (std::size_t i = 0; i < count; ++i) {
    values[i] = values[i] < floor ? 0.0F : values[i];
    sum += values[i];
  }
  return sum;
}

template <typename Value>
std::span<Value> chunk(std::span<Value> values, std::size_t start) {
  return values.subspan(start, std::min(kChunk, values.size() - start));
}

struct Candidate {
  Token token;
  float value;
};

bool ranks_before(const Candidate& a, const Candidate& b) {
  return a.value != b.value ? a.value > b.value : a.token < b.token;
}

void keep_best(std::vector<Candidate>& candidates, std::size_t count) {
  if (count < candidates.size()) {
    std::ranges::nth_element(candidates, candidates.begin() + count, ranks_before);
    candidates.resize(count);
  }
  std::ranges::sort(candidates, ranks_before);
}

// Returns the token with the largest logit, or the first such token in a tie. Throws if all tokens are
// banned.
Candidate best_of(std::span<const float> logits) {
  float top = kBanned;
  std::size_t top_start = 0;
  for (std::size_t start = 0; start < logits.size(); start += kChunk) {
    const float value = largest(&logits[start], chunk(logits, start).size());
    if (value > top) {
      top = value;
      top_start = start;
    }
  }
  if (top == kBanned) throw InputError("no token can be chosen: every logit is masked or not a number");
  const auto place = std::ranges::find(logits.subspan(top_start), top);
  return {static_cast<Token>(&*place - logits.data()), top};
}

// The `count` largest logits that are not banned, best first.
std::vector<Candidate> likeliest(std::span<const float> logits, std::size_t count) {
  if (count == 0) return {};
  const auto part = [&](std::size_t index) {
    return logits.subspan(index * kSmallChunk, std::min(kSmallChunk, logits.size() - index * kSmallChunk));
  };
  std::vector<float> tops((logits.size() + kSmallChunk - 1) / kSmallChunk);
  for (std::size_t i = 0; i < tops.size(); ++i) tops[i] = largest(part(i).data(), part(i).size());
  // The floor is the `count`-th largest of the chunks' maxima, so at least `count` logits reach it.
  float floor = std::numeric_limits<float>::lowest();
  if (std::vector<float> ranked = tops; count <= ranked.size()) {
    std::ranges::nth_element(ranked, ranked.begin() + (count - 1), std::greater{});
    floor = std::max(floor, ranked[count - 1]);
  }
  std::vector<Candidate> kept;
  for (std::size_t i = 0; i < tops.size(); ++i) {
    if (tops[i] < floor) continue;
    for (const float& logit : part(i)) {
      if (logit >= floor) kept.push_back({static_cast<Token>(&logit - logits.data()), logit});
    }
  }
  keep_best(kept, count);
  return kept;
}

float log_normaliser(std::span<const float> logits) {
  const float top = best_of(logits).value;
  std::array<float, kChunk> weights;
  double total = 0;
  for (std::size_t start = 0; start < logits.size(); start += kChunk) {
    total += exponentiate(&logits[start], weights.data(), chunk(logits, start).size(), top, 1, 0);
  }
  return top + static_cast<float>(std::log(total));
}

bool in_vocabulary(Token token, std::span<const float> logits) {
  return token >= 0 && static_cast<std::size_t>(token) < logits.size();
}

void penalise(std::span<float> logits, const Params& params, const Context& context) {
  // Each token counts 1 for being in the history, plus 1 for each time it was generated. All counts are 0
  // between calls.
  thread_local std::vector<int> uses;
  uses.resize(std::max(uses.size(), logits.size()));
  for (std::size_t i = 0; i < context.history.size(); ++i) {
    const Token token = context.history[i];
    if (!in_vocabulary(token, logits)) continue;
    uses[token] = std::max(uses[token], 1) + (std::cmp_less(i, context.prompt_tokens) ? 0 : 1);
  }
  for (const Token token : context.history) {
    if (!in_vocabulary(token, logits) || uses[token] == 0) continue;
    const int generated = std::exchange(uses[token], 0) - 1;
    float& logit = logits[token];
    logit = logit > 0 ? logit / params.repetition_penalty : logit * params.repetition_penalty;
    if (generated > 0) logit -= params.presence_penalty + params.frequency_penalty * generated;
  }
}

void apply_penalties_and_bias(std::span<float> logits, const Params& params, const Context& context) {
  if (needs_history(params)) penalise(logits, params, context);
  for (const Bias& bias : params.logit_bias) {
    if (in_vocabulary(bias.token, logits)) logits[bias.token] += bias.bias;
  }
}

void mask(std::span<float> logits, std::span<const std::uint32_t> allowed) {
  for (std::size_t start = 0; start < logits.size(); start += 32) {
    const std::uint32_t word = start / 32 < allowed.size() ? allowed[start / 32] : 0;
    const auto part = logits.subspan(start, std::min<std::size_t>(32, logits.size() - start));
    if (word == 0) {
      std::ranges::fill(part, kBanned);
      continue;
    }
    for (std::uint32_t banned = ~word; banned != 0; banned &= banned - 1) {
      if (const std::size_t bit = std::countr_zero(banned); bit < part.size()) part[bit] = kBanned;
    }
  }
}

// The index at which the running sum passes `left`, which is reduced by what came before it.
std::size_t pass(std::span<const float> weights, double& left) {
  std::size_t last = 0;
  for (std::size_t i = 0; i < weights.size(); ++i) {
    if (weights[i] == 0) continue;
    last = i;
    if (left < weights[i]) break;
    left -= weights[i];
  }
  return last;
}

// A weight is an unnormalised probability: 1 for the likeliest token, and 0 for any below min-p. A draw goes
// through the head, which is the likeliest tokens in order of rank, and only then through the tail.
class Head {
 public:
  Head(std::vector<Candidate> ranked, const Params& params)
      : ranked_(std::move(ranked)), weights_(ranked_.size()) {
    std::ranges::transform(ranked_, weights_.begin(), &Candidate::value);
    total_ = exponentiate(weights_.data(), weights_.data(), weights_.size(), ranked_[0].value,
                          1 / params.temperature, std::min(params.min_p, 1.0F));
  }

  [[nodiscard]] std::span<const Candidate> ranked() const { return ranked_; }
  [[nodiscard]] double total() const { return total_; }
  [[nodiscard]] bool has_tail() const { return weights_.back() > 0; }

  // `point` is from 0 to 1. A token is in the nucleus if those that rank before it weigh less than `limit`.
  // Empty if the draw falls in the tail.
  [[nodiscard]] std::optional<Token> draw(double point, double tail, double limit) const {
    double nucleus = 0;
    std::size_t count = 0;
    while (count < weights_.size() && (count == 0 || nucleus < limit)) nucleus += weights_[count++];
    const bool reaches_tail = nucleus < limit && tail > 0;
    double left = point * (reaches_tail ? total_ + tail : nucleus);
    if (reaches_tail && left >= total_) return std::nullopt;
    return ranked_[pass(std::span(weights_).first(count), left)].token;
  }

 private:
  std::vector<Candidate> ranked_;
  std::vector<float> weights_;
  double total_;
};

// The weights of all tokens outside the Head, with the sum of each chunk.
class Tail {
 public:
  // Takes over the memory of `logits`.
  Tail(std::span<float> logits, const Head& head, const Params& params) : values_(logits) {
    for (const Candidate& candidate : head.ranked()) logits[candidate.token] = kBanned;
    for (std::size_t start = 0; start < logits.size(); start += kChunk) {
      const auto part = chunk(logits, start);
      sums_.push_back(exponentiate(part.data(), part.data(), part.size(), head.ranked()[0].value,
                                   1 / params.temperature, std::min(params.min_p, 1.0F)));
      total_ += sums_.back();
    }
  }

  [[nodiscard]] double total() const { return total_; }

  [[nodiscard]] Token draw(double point) const {
    double left = point * total_;
    const std::size_t start = kChunk * pass(sums_, left);
    return static_cast<Token>(start + pass(chunk(values_, start), left));
  }

  // Drops the token and all that rank after it.
  void keep_before(Token token) {
    const float weight = values_[token];
    const float above = std::nextafter(weight, 2.0F);
    total_ = 0;
    for (std::size_t start = 0; start < values_.size(); start += kChunk) {
      float& sum = sums_[start / kChunk];
      if (sum == 0) continue;
      const auto part = chunk(values_, start);
      const std::size_t earlier = std::min(part.size(), std::max<std::size_t>(token, start) - start);
      sum = keep_at_least(part.data(), earlier, weight) +
            keep_at_least(part.data() + earlier, part.size() - earlier, above);
      total_ += sum;
    }
  }

 private:
  std::span<float> values_;
  std::vector<float> sums_;
  double total_ = 0;
};

Random randomness_for(const Params& params, int position) {
  return Random(mix(params.seed) + static_cast<std::uint64_t>(position));
}

// Picks a token when `ranked` holds all the candidates that there are to choose from.
Token pick_among(std::vector<Candidate> ranked, const Params& params, int position) {
  if (ranked.size() == 1) return ranked[0].token;
  const Head head(std::move(ranked), params);
  return *head.draw(randomness_for(params, position).uniform(), 0, params.top_p * head.total());
}

Token pick(std::span<float> logits, const Params& params, int position) {
  const Candidate best = best_of(logits);
  if (params.temperature < kGreedyTemperature || std::isinf(best.value)) return best.token;
  if (params.top_k > 0 && std::cmp_less(params.top_k, logits.size()))
    return pick_among(likeliest(logits, params.top_k), params, position);
  const Head head(likeliest(logits, kShortlistTokens), params);
  Tail tail(logits, head, params);
  const double limit = params.top_p * (head.total() + tail.total());
  // Drawing until a token is in the nucleus needs no sort. Each miss rules out everything after it, so the
  // draws are few.
  for (Random random = randomness_for(params, position);;) {
    if (const std::optional<Token> token = head.draw(random.uniform(), tail.total(), limit)) return *token;
    const Token token = tail.draw(random.uniform());
    if (params.top_p >= 1) return token;
    tail.keep_before(token);
    if (head.total() + tail.total() < limit) return token;
  }
}

bool raises_any_logit(const Params& params) {
  return params.presence_penalty < 0 || params.frequency_penalty < 0 || params.repetition_penalty < 1 ||
         std::ranges::any_of(params.logit_bias, [](const Bias& bias) { return bias.bias > 0; });
}

// The shortlist's tokens that still outrank all others after the penalties, the bias and the mask.
std::vector<Candidate> sure_candidates(const Shortlist& shortlist, const Params& params,
                                       const Context& context) {
  thread_local std::vector<float> row;  // Only the entries at the shortlist's tokens are meaningful.
  row.resize(std::max<std::size_t>(row.size(), std::ranges::max(shortlist.tokens) + 1));
  for (std::size_t i = 0; i < shortlist.tokens.size(); ++i) row[shortlist.tokens[i]] = shortlist.logits[i];
  apply_penalties_and_bias(row, params, context);
  const float floor = std::ranges::min(shortlist.logits);
  std::vector<Candidate> sure;
  sure.reserve(shortlist.tokens.size());
  for (const Token token : shortlist.tokens) {
    const std::size_t word = token / 32;
    const bool is_allowed = context.allowed.empty() ||
                            (word < context.allowed.size() && (context.allowed[word] >> token % 32 & 1) != 0);
    if (is_allowed && row[token] >= floor) sure.push_back({token, row[token]});
  }
  return sure;
}

// What pick() would give for the whole row, if the shortlist is enough to tell.
std::optional<Token> pick_from(const Shortlist& shortlist, const Params& params, const Context& context) {
  const auto is_finite = [](float logit) { return std::isfinite(logit); };
  if (raises_any_logit(params) || !std::ranges::all_of(shortlist.logits, is_finite)) return std::nullopt;
  std::vector<Candidate> ranked = sure_candidates(shortlist, params, context);
  if (const int top_k = params.temperature < kGreedyTemperature ? 1 : params.top_k; top_k > 0) {
    if (std::ssize(ranked) < top_k) return std::nullopt;
    keep_best(ranked, top_k);
    return pick_among(std::move(ranked), params, context.position);
  }
  // The tail's weight is known only as the model gave it.
  if (needs_history(params) || !params.logit_bias.empty() || !context.allowed.empty()) return std::nullopt;
  keep_best(ranked, kShortlistTokens);
  const Head head(std::move(ranked), params);
  const bool knows_tail =
      params.min_p <= 0 && shortlist.temperature == params.temperature && shortlist.share > 0;
  if (head.has_tail() && !knows_tail) return std::nullopt;
  const double tail = head.has_tail() ? head.total() * std::max(0.0, 1.0 / shortlist.share - 1) : 0;
  return head.draw(randomness_for(params, context.position).uniform(), tail,
                   params.top_p * (head.total() + tail));
}

}  // namespace

bool needs_history(const Params& params) {
  return params.presence_penalty != 0 || params.frequency_penalty != 0 || params.repetition_penalty != 1;
}

Choice choose(const Logits& row, const Params& params, const Context& context) {
  for (const float value : {params.temperature, params.top_p, params.min_p, params.presence_penalty,
                            params.frequency_penalty, params.repetition_penalty}) {
    if (!std::isfinite(value)) throw InputError("a sampling parameter is {}, not a finite number", value);
  }
  if (row.shortlist() && params.logprobs < 0) {
    if (const std::optional<Token> token = pick_from(*row.shortlist(), params, context)) return {*token};
  }
  const std::span<float> logits = row.whole();
  thread_local std::vector<float> original;
  if (params.logprobs >= 0) original.assign(logits.begin(), logits.end());

  apply_penalties_and_bias(logits, params, context);
  if (!context.allowed.empty()) mask(logits, context.allowed);
  const Token token = pick(logits, params, context.position);
  return params.logprobs >= 0 ? score(original, token, params.logprobs) : Choice{token};
}

Choice guess(const Logits& logits, Params params, int position) {
  params.presence_penalty = params.frequency_penalty = 0;
  params.repetition_penalty = 1;
  const std::optional<Shortlist>& shortlist = logits.shortlist();
  params.logprobs = shortlist ? -1 : 0;
  Choice choice = choose(logits, params, {.position = position});
  if (!shortlist) return choice;
  const auto place = std::ranges::find(shortlist->tokens, choice.token) - shortlist->tokens.begin();
  choice.logprob = score(shortlist->logits, static_cast<Token>(place), 0).logprob;
  return choice;
}

Choice score(std::span<const float> logits, Token token, int alternatives) {
  const float normaliser = log_normaliser(logits);
  Choice choice{token, in_vocabulary(token, logits) ? logits[token] - normaliser : kBanned};
  for (const Candidate& candidate : likeliest(logits, alternatives))
    choice.alternatives.push_back({candidate.token, candidate.value - normaliser});
  return choice;
}

}  // namespace millrace::sample
