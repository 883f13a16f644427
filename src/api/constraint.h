#pragma once

#include <mutex>
#include <optional>

#include "coordinator/service.h"
#include "grammar/matcher.h"

namespace millrace::api {

// Holds one choice to its grammar. Each step has a budget, past which it throws InputError.
class GrammarConstraint final : public coordinator::Constraint {
 public:
  GrammarConstraint(const grammar::Matcher& start, std::vector<std::uint32_t> mask)
      : matcher_(start), mask_(std::move(mask)) {}

  // Before take_over(): takes the token, if the grammar allows it. That is quick, since it needs no mask. If
  // even that is past its budget, it refuses the token and is broken, and take_over() throws.
  bool follow(Token token);
  [[nodiscard]] bool is_broken() const { return !problem_.empty(); }

  void take_over() override;
  void prepare(Token token) override;
  void accept(Token token) override;
  std::vector<std::uint32_t> allowed() override { return mask_; }

 private:
  std::mutex mutex_;
  grammar::Matcher matcher_;
  std::vector<std::uint32_t> mask_;
  std::optional<Token> prepared_;  // The matcher has taken it, though the reply has not yet.
  std::vector<std::uint32_t> next_mask_;
  std::string problem_;
};

}  // namespace millrace::api
