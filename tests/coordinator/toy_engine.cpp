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

std::string stored_form(std::span<const std::uint64_t> hashes, const Segment& segment, int layer,
                        bool has_state) {
  std::uint64_t sum = has_state && segment.is_checkpoint ? mix(hashes.back()) : 0;
  for (int position = segment.begin; position < segment.end; ++position) sum += hashes[position];
  return std::string(kPlainKv) + std::to_string(mix(sum + layer));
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
    const Sequence& sequence = count(entry);
    Kv& kv = kv_[sequence.slot];
    if (entry.parent != 0 && entry.position > 0) kv = kv_.at(find(entry.parent)->slot);
    require(std::ranges::count(kv.lacking, 0) == std::ssize(kv.lacking),
            "a sequence runs only once it is restored");
    kv.tokens.resize(entry.position);
    kv.hashes.resize(entry.position);
    for (int i = 0; i < entry.tokens; ++i) {
      for (const Segment& checkpoint : entry.checkpoints) {
        if (checkpoint.end == entry.position + i) read(sequence, checkpoint);
      }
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
    std::vector<Token> tokens = kv_.at(find(batch[index].sequence)->slot).tokens;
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
  if (const Sequence* known = find(sequence)) kv_.erase(known->slot);
  CountingEngine::release(sequence);
}

void Engine::go_back(const Sequence& sequence, int tokens) {
  kv_[sequence.slot].tokens.resize(tokens);
  kv_[sequence.slot].hashes.resize(tokens);
}

// A layer's bytes are text, so that a search of the disk can find them if they are not encrypted. The state
// of a model that needs snapshots stands for all the tokens that the sequence has at the time.
void Engine::read(const Sequence& sequence, const Segment& segment) {
  const Kv& kv = kv_[sequence.slot];
  require(std::ssize(kv.hashes) >= segment.end, "only KV that was computed is saved");
  SegmentBytes bytes{sequence.layer};
  for (int layer = sequence.layer; layer < layers().end; ++layer)
    bytes.layers.push_back(stored_form(kv.hashes, segment, layer, shape_.needs_snapshots));
  copies_.push_back({segment.name, std::move(bytes)});
}

void Engine::take_cells(const Sequence& sequence, std::span<const Token> tokens) {
  Kv& kv = kv_[sequence.slot] = {{tokens.begin(), tokens.end()}};
  for (const Token token : tokens)
    kv.hashes.push_back(extend(kv.hashes.empty() ? 1 : kv.hashes.back(), token));
  kv.lacking.assign(tokens.size() + (shape_.needs_snapshots ? 1 : 0), layers().end - sequence.layer);
}

void Engine::write(const Sequence& sequence, const Segment& segment, const SegmentBytes& bytes) {
  Kv& kv = kv_.at(sequence.slot);
  const int end = segment.end + (segment.is_checkpoint && shape_.needs_snapshots ? 1 : 0);
  for (int layer = bytes.first_layer; const std::string& own : bytes.layers) {
    require(own == stored_form(kv.hashes, segment, layer++, shape_.needs_snapshots),
            "restored KV is that of its tokens");
    for (int position = segment.begin; position < end; ++position) --kv.lacking[position];
  }
  if (hooks_.on_write) hooks_.on_write();
}

worker::Loaded load(Shape shape, const wire::AssignT& stage, int batch_tokens, Engine::Hooks hooks) {
  return {.engine = std::make_unique<Engine>(shape, stage, batch_tokens, std::move(hooks)),
          .model_layers = shape.layers,
          .kv_blocks = stage.kv_blocks,
          .max_batch_tokens = batch_tokens,
          .needs_snapshots = shape.needs_snapshots,
          .expected_s = [](auto) { return 0.0; }};
}

}  // namespace millrace::toy
