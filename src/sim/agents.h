#pragma once

#include <map>
#include <optional>
#include <span>

#include "base/random.h"
#include "sim/traces.h"

namespace millrace::sim {

// A load of conversations, for the load generator and the simulator alike.
struct Replay {
  std::vector<Conversation> conversations;
  int agents = 0;  // How many conversations go on at once; 0 for all.
  // No agent takes a second turn until all have taken their first, so that later turns show a steady state.
  bool starts_warm = false;

  [[nodiscard]] std::int64_t turns() const;
  // The prompt tokens that a perfect cache would leave to compute.
  [[nodiscard]] std::int64_t new_tokens() const;
};

// Says which turn is due when, and makes its prompt. It has no clock; times count from the start.
class Agents {
 public:
  struct Request {
    int conversation = 0;
    bool is_first = false;
    Lengths lengths;
    std::span<const Token> prompt;  // Valid until end() is called for the conversation.
  };

  // `replay` must outlive it.
  Agents(const Replay& replay, std::uint64_t seed);

  // Empty while every agent waits for a reply, and at the end.
  [[nodiscard]] std::optional<double> next_due_s() const;
  Request take();  // The turn that is due next.
  void end(int conversation, double now_s);

 private:
  struct Progress {
    std::size_t turns = 0;
    std::vector<Token> prompt;
  };

  void schedule_next_turn(int conversation, double now_s);

  const Replay& replay_;
  Random random_;
  std::vector<Progress> progress_;
  std::multimap<double, int> due_;
  int begun_ = 0;
  int cold_ = 0;  // The agents that the others wait for, with Replay::starts_warm.
  std::vector<int> held_;
};

// A random token that is printable ASCII in byte-level and SentencePiece vocabularies alike.
inline Token random_token(Random& random) { return static_cast<Token>(36 + random.below(54)); }

}  // namespace millrace::sim
