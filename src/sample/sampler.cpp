#include "sample/sampler.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>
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
constexpr std::size_t kChunk =
    512;  // Each pass keeps one figure a chunk, so that later ones skip most chunks.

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

// The first of the largest. Throws if all are banned.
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

// The `count` largest values above `floor`, best first.
std::vector<Candidate> top_values(std::span<const float> values, std::size_t count, float floor) {
  std::vector<Candidate> kept;
  const auto trim = [&] {
    if (kept.size() <= count) return;
    std::nth_element(kept.begin(), kept.begin() + count, kept.end(), ranks_before);
    floor = kept[count].value;
    kept.resize(count);
  };
  for (std::size_t start = 0; start < values.size(); start += kChunk) {
    const auto part = chunk(values, start);
    if (!(largest(part.data(), part.size()) > floor)) continue;
    for (std::size_t i = 0; i < part.size(); ++i) {
      if (part[i] > floor) kept.push_back({static_cast<Token>(start + i), part[i]});
    }
    if (kept.size() > 2 * count) trim();
  }
  trim();
  std::ranges::sort(kept, ranks_before);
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
  thread_local std::vector<int>
      uses;  // 1 for being seen, plus 1 for each time generated; all 0 between calls.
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

// Unnormalised probabilities, with the sum of each chunk.
class Weights {
 public:
  // Takes over the memory of `logits`.
  Weights(std::span<float> logits, float top, const Params& params) : values_(logits) {
    const float floor = std::min(params.min_p, 1.0F);
    for (std::size_t start = 0; start < logits.size(); start += kChunk) {
      const auto part = chunk(logits, start);
      sums_.push_back(
          exponentiate(part.data(), part.data(), part.size(), top, 1 / params.temperature, floor));
      total_ += sums_.back();
    }
  }

  [[nodiscard]] Token draw(Random& random) const {
    double left = random.uniform() * total_;
    const std::size_t start = kChunk * pass(sums_, left);
    return static_cast<Token>(start + pass(chunk(values_, start), left));
  }

  // A token is in the nucleus if those that rank before it weigh less than `top_p` of the whole. Drawing
  // until one is in needs no sort. Each miss rules out everything after it, so the draws are few.
  Token draw_from_nucleus(Random& random, double top_p) {
    const double limit = top_p * total_;
    while (true) {
      const Token token = draw(random);
      keep_before(token);
      if (total_ < limit || total_ == 0) return token;
    }
  }

 private:
  // The index at which the running sum passes `left`, which is reduced by what came before it.
  static std::size_t pass(std::span<const float> weights, double& left) {
    std::size_t last = 0;
    for (std::size_t i = 0; i < weights.size(); ++i) {
      if (weights[i] == 0) continue;
      last = i;
      if (left < weights[i]) break;
      left -= weights[i];
    }
    return last;
  }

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

  std::span<float> values_;
  std::vector<float> sums_;
  double total_ = 0;
};

Token draw(std::span<float> logits, float top, const Params& params, Random& random) {
  Weights weights(logits, top, params);
  return params.top_p < 1 ? weights.draw_from_nucleus(random, params.top_p) : weights.draw(random);
}

Token pick(std::span<float> logits, const Params& params, int position) {
  const Candidate best = best_of(logits);
  if (params.temperature < 1e-6F || std::isinf(best.value)) return best.token;
  Random random(mix(params.seed) + static_cast<std::uint64_t>(position));
  if (params.top_k <= 0 || std::cmp_greater_equal(params.top_k, logits.size())) {
    return draw(logits, best.value, params, random);
  }
  const std::vector<Candidate> kept = top_values(logits, params.top_k, kBanned);
  std::ranges::transform(kept, logits.begin(), &Candidate::value);
  return kept[draw(logits.first(kept.size()), best.value, params, random)].token;
}

}  // namespace

bool needs_history(const Params& params) {
  return params.presence_penalty != 0 || params.frequency_penalty != 0 || params.repetition_penalty != 1;
}

Choice choose(std::span<float> logits, const Params& params, const Context& context) {
  for (const float value : {params.temperature, params.top_p, params.min_p, params.presence_penalty,
                            params.frequency_penalty, params.repetition_penalty}) {
    if (!std::isfinite(value)) throw InputError("a sampling parameter is {}, not a finite number", value);
  }
  thread_local std::vector<float> original;
  if (params.logprobs >= 0) original.assign(logits.begin(), logits.end());

  if (needs_history(params)) penalise(logits, params, context);
  for (const Bias& bias : params.logit_bias) {
    if (in_vocabulary(bias.token, logits)) logits[bias.token] += bias.bias;
  }
  if (!context.allowed.empty()) mask(logits, context.allowed);
  const Token token = pick(logits, params, context.position);
  return params.logprobs >= 0 ? score(original, token, params.logprobs) : Choice{token};
}

Choice guess(std::span<float> logits, Params params, int position) {
  params.presence_penalty = params.frequency_penalty = 0;
  params.repetition_penalty = 1;
  params.logprobs = 0;
  return choose(logits, params, {.position = position});
}

Choice score(std::span<const float> logits, Token token, int alternatives) {
  const float normaliser = log_normaliser(logits);
  Choice choice{token, in_vocabulary(token, logits) ? logits[token] - normaliser : kBanned};
  for (const Candidate& candidate : top_values(logits, alternatives, kBanned))
    choice.alternatives.push_back({candidate.token, candidate.value - normaliser});
  return choice;
}

}  // namespace millrace::sample
