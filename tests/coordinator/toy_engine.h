#pragma once

#include <map>
#include <stdexcept>

#include "engine/counting_engine.h"
#include "schedule/messages.h"
#include "worker/stage_runner.h"

// A toy language model, on which seeded schedules run the real worker's code.
namespace millrace::toy {

inline constexpr int kVocabulary = 64;
inline constexpr Token kStopToken = 0;
inline constexpr std::string_view kPlainKv = "plain KV ";  // Every layer of a segment begins with this.

// Not an Error, so that none of the code under test catches it.
struct BrokenRule {
  std::string rule;
};

inline void require(bool holds, std::string_view rule) {
  if (!holds) throw BrokenRule{std::string(rule)};
}

// The model's next token. It depends on every token before it, and the model often repeats itself.
Token next_token(std::span<const Token> tokens);
// A drafter for the model, which is mostly right.
std::vector<schedule::Guess> guess_after(std::vector<Token> tokens, int count);

struct Shape {
  int layers = 0;
  bool needs_snapshots = false;
  bool is_draft_model = false;  // It says what guess_after() does.
};

// It has the real engine's limits and checks, and keeps the tokens that its KV stands for. Each activation is
// a hash of those, so a stage whose KV differs from that of the stage before spoils the reply.
class Engine final : public engine::CountingEngine {
 public:
  struct Hooks {
    std::function<void(int tokens)> on_run;  // It may throw, as a device that fails does.
    std::function<void(int kv_blocks, int sequences)> on_shrink;
    std::shared_ptr<void> memory;  // Dropped with the engine.
    std::function<void()> on_write;
  };

  Engine(Shape shape, const wire::AssignT& stage, int batch_tokens, Hooks hooks);

  Outputs run(std::span<const engine::BatchEntry> batch, const engine::LogitsHandler& on_logits) override;
  void guess(std::span<const engine::BatchEntry> batch, std::span<const engine::Acceptance> acceptances,
             const engine::GuessHandler& choose) override;
  void shrink(int kv_blocks, int sequences) override;
  void release(engine::SequenceId sequence) override;
  [[nodiscard]] std::string kernels() const override { return "toy"; }

 private:
  struct Kv {
    std::vector<Token> tokens;
    std::vector<std::uint64_t>
        hashes;  // Of the tokens up to each one. It is 0 from the first that was spoilt.
    // In a restored sequence, how many layers' bytes each token, and then the state, still lacks.
    std::vector<int> lacking;
  };

  void go_back(const Sequence& sequence, int tokens) override;
  void read(const Sequence& sequence, const Segment& segment) override;
  void take_cells(const Sequence& sequence, std::span<const Token> tokens) override;
  void write(const Sequence& sequence, const Segment& segment, const SegmentBytes& bytes) override;
  Logits logits_for(Token token, float margin);

  Shape shape_;
  Hooks hooks_;
  std::map<int, Kv> kv_;  // By slot.
  std::vector<std::vector<float>> rows_;
  std::vector<float> logits_ = std::vector<float>(kVocabulary);
};

worker::Loaded load(Shape shape, const wire::AssignT& stage, int batch_tokens, Engine::Hooks hooks = {});

}  // namespace millrace::toy
