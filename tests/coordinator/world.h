#pragma once

#include <cmath>
#include <map>
#include <stdexcept>

#include "base/random.h"
#include "coordinator/pool.h"

namespace millrace::coordinator {

inline void require(bool holds, const std::string& rule) {
  if (!holds) throw std::runtime_error(rule);
}

// What the pretended models say after some tokens, and make of a passage.
inline Token next_token(std::span<const Token> tokens) {
  std::uint64_t state = 0;
  for (const Token token : tokens) state = mix(state + token);
  return static_cast<Token>(state % 200);
}

class PretendWorker;

// A clock and an agenda, on which every delay is drawn from the seed.
class World : public Environment {
 public:
  explicit World(std::uint64_t seed) : random(seed) {}

  [[nodiscard]] double now_s() const override { return now_s_; }
  void post(Task task) override { at(now_s_, std::move(task)); }
  void offload(Work /*kind*/, std::function<Task()> work) override { after(1.5, work()); }

  void at(double time_s, Task task) { agenda_.emplace(time_s, std::move(task)); }
  // Mostly soon.
  void after(double most_s, Task task) { at(now_s_ + draw(most_s), std::move(task)); }
  double draw(double most_s) { return most_s * std::pow(random.uniform(), 3); }
  bool one_in(int odds) { return random.below(odds) == 0; }

  void step() {
    const auto next = agenda_.extract(agenda_.begin());
    now_s_ = next.key();
    next.mapped()();
  }

  Random random;
  std::map<std::string, std::uint64_t> tally;
  std::map<std::string, PretendWorker*> addresses;
  std::unique_ptr<Pool> pool;  // Null while the coordinator is down.

 private:
  double now_s_ = 0;
  std::multimap<double, Task> agenda_;
};

}  // namespace millrace::coordinator
