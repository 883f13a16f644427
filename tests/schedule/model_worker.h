#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <span>
#include <vector>

#include "base/error.h"
#include "schedule/messages.h"
#include "schedule/stage_queue.h"

namespace millrace::schedule {

inline constexpr Token kStopToken = 0;

inline void require(bool holds, const char* rule) {
  if (!holds) throw Error("{}", rule);
}

// A language model whose next token depends on every token before it, and which often repeats itself.
Token next_token(std::span<const Token> tokens);

// A drafter for it, which is mostly right.
std::vector<Guess> guess_after(std::vector<Token> tokens, int count);

struct Traveller {
  Pass pass;
  int layer = 0;               // The next that it needs.
  std::uint64_t upstream = 0;  // A hash of the KV that the stage before computed it from.
};

// What a worker may do only for a stated reason, which the whole cluster knows.
struct Excuses {
  const std::set<SequenceId>& given_up;  // The coordinator has abandoned them; the worker may not know yet.
  bool release_under_way = false;
};

// A stage that follows the protocol to the letter, keeps the tokens that its KV stands for, and throws Error
// at anything that would make a real one fail or answer wrongly.
class ModelWorker {
 public:
  struct Output {
    std::map<StageId, std::vector<Traveller>> onward;
    std::vector<PassDone> results;
  };

  ModelWorker(Stage stage, int model_layers, bool needs_snapshots);

  [[nodiscard]] const Stage& stage() const { return stage_; }
  [[nodiscard]] bool has_work() const { return !held_.empty() || !queue_.empty(); }
  [[nodiscard]] bool is_holding() const { return !held_.empty(); }
  [[nodiscard]] std::size_t sequences() const { return sequences_.size(); }

  void receive(std::vector<Traveller> message);
  void release(const Release& release);
  Output run(const Excuses& excuses);

 private:
  struct Held {
    Route route;
    std::vector<Token> tokens;
    Snapshots snapshots{};
    std::pair<int, Token> sampled{};
  };

  [[nodiscard]] int used_blocks() const;
  [[nodiscard]] bool can_start(const Pass& pass) const;
  void open(const Pass& pass);
  bool run(Traveller& traveller, const Excuses& excuses, Output& output);
  void sample(const Pass& pass, std::vector<Token> context, Output& output);

  Stage stage_;
  int model_layers_;
  bool needs_snapshots_;
  StageQueue<Traveller> queue_;
  std::vector<Traveller> held_;  // The rest of a run that was short of room.
  std::map<SequenceId, Held> sequences_;
  std::set<SequenceId> tombstones_;
  std::set<SequenceId> released_;
};

}  // namespace millrace::schedule
