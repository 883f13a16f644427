#include "toy_engine.h"

#include "base/random.h"

namespace millrace::toy {
namespace {

std::uint64_t extend(std::uint64_t hash, Token token) {
  return (hash * 1'000'003 + 2 * std::uint64_t(token)) | 1;
}

std::uint64_t hash_of(std::span<const Token> tokens) {
  std::uint64_t hash = 1;
  for (const Token token : tokens) hash = extend(hash, token);
  return hash;
}

Token token_after(std::span<const Token> tokens, std::uint64_t hash) {
  constexpr std::size_t kPeriod = 7;
  const std::uint64_t draw = mix(hash);
  if (draw % 97 == 0) return kStopToken;
  if (draw % 9 != 0 && tokens.size() >= kPeriod) return tokens[tokens.size() - kPeriod];
  return static_cast<Token>(1 + (draw >> 32) % (kVocabulary - 2));
}

constexpr Token kSpoiltToken = kVocabulary - 1;  // The model never says this.

float activation_of(std::uint64_t hash, int layer) {
  return static_cast<float>(mix(hash + layer) % (1 << 20));
}

engine::CountingEngine::Limits limits_of(Shape shape, const wire::AssignT& stage, int batch_tokens) {
  std::vector<int> row_values;
  for (int layer = stage.begin; layer <= stage.end; ++layer)
    row_values.push_back(layer > 0 && layer < shape.layers ? 1 : 0);
  return {{stage.begin, stage.end}, row_values,      kVocabulary,          stage.context, batch_tokens,
          stage.kv_blocks,          stage.sequences, shape.needs_snapshots};
}

}  // namespace

Token next_token(std::span<const Token> tokens) { return token_after(tokens, hash_of(tokens)); }

std::vector<schedule::Guess> guess_after(std::vector<Token> tokens, int count) {
  std::vector<schedule::Guess> guesses;
  while (std::ssize(guesses) < count) {
    const std::uint64_t draw = mix(hash_of(tokens)) >> 8;
    tokens.push_back(draw % 5 == 0 ? 1 : next_token(tokens));
    guesses.push_back({tokens.back(), static_cast<float>(draw % 11) / 10});
  }
  return guesses;
}

Engine::Engine(Shape shape, const wire::AssignT& stage, int batch_tokens, Hooks hooks)
    : CountingEngine(limits_of(shape, stage, batch_tokens)), shape_(shape), hooks_(std::move(hooks)) {}

Logits Engine::logits_for(Token token, float margin) {
  std::ranges::fill(logits_, 0.0F);
  logits_[token] = margin;
  return Logits(logits_);
}

Engine::Outputs Engine::run(std::span<const engine::BatchEntry> batch,
                            const engine::LogitsHandler& on_logits) {
  check(batch);
  int tokens = 0;
  for (const engine::BatchEntry& entry : batch) tokens += entry.tokens;
  if (hooks_.on_run) hooks_.on_run(tokens);
  const bool is_last = layers().end == shape_.layers;
  rows_.assign(batch.size(), {});
  for (std::size_t index = 0; index < batch.size(); ++index) {
    const engine::BatchEntry& entry = batch[index];
    count(entry);
    Kv& kv = kv_[entry.sequence];
    if (entry.parent != 0 && entry.position > 0) kv = kv_.at(entry.parent);
    kv.tokens.resize(entry.position);
    kv.hashes.resize(entry.position);
    for (int i = 0; i < entry.tokens; ++i) {
      const std::uint64_t before = kv.hashes.empty() ? 1 : kv.hashes.back();
      const std::uint64_t hash = extend(before, entry.token_ids[i]);
      const bool is_sound =
          before != 0 && (entry.layer == 0 || entry.activations[i] == activation_of(hash, entry.layer));
      kv.tokens.push_back(entry.token_ids[i]);
      kv.hashes.push_back(is_sound ? hash : 0);
      if (!is_last) rows_[index].push_back(activation_of(kv.hashes.back(), layers().end));
      const int row = i - (entry.tokens - entry.logit_rows);
      if (!is_last || row < 0 || !on_logits) continue;
      if (shape_.is_draft_model) {
        const schedule::Guess guess = guess_after(kv.tokens, 1)[0];
        on_logits(index, row, logits_for(guess.token, 2 + 6 * guess.confidence));
      } else {
        on_logits(index, row, logits_for(is_sound ? token_after(kv.tokens, hash) : kSpoiltToken, 100));
      }
    }
  }
  return {rows_.begin(), rows_.end()};
}

void Engine::guess(std::span<const engine::BatchEntry> batch, std::span<const engine::Acceptance> acceptances,
                   const engine::GuessHandler& choose) {
  for (std::size_t index = 0; index < batch.size(); ++index) {
    if (acceptances[index].guesses == 0) continue;
    std::vector<Token> tokens = kv_.at(batch[index].sequence).tokens;
    tokens.resize(batch[index].position + acceptances[index].kept);
    tokens.push_back(acceptances[index].next);
    for (const schedule::Guess& guess : guess_after(tokens, acceptances[index].guesses))
      choose(index, logits_for(guess.token, 2 + 6 * guess.confidence));
  }
}

void Engine::shrink(int kv_blocks, int sequences) {
  CountingEngine::shrink(kv_blocks, sequences);
  if (hooks_.on_shrink) hooks_.on_shrink(kv_blocks, sequences);
}

void Engine::release(engine::SequenceId sequence) {
  CountingEngine::release(sequence);
  kv_.erase(sequence);
}

worker::Loaded load(Shape shape, const wire::AssignT& stage, int batch_tokens, Engine::Hooks hooks) {
  return {.engine = std::make_unique<Engine>(shape, stage, batch_tokens, std::move(hooks)),
          .model_layers = shape.layers,
          .kv_blocks = stage.kv_blocks,
          .max_batch_tokens = batch_tokens,
          .expected_s = [](auto) { return 0.0; }};
}

}  // namespace millrace::toy
