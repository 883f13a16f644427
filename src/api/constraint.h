#pragma once

#include <mutex>
#include <optional>

#include "coordinator/service.h"
#include "grammar/matcher.h"

namespace millrace::api {

// Holds one choice of a reply to its grammar. Each step has a time budget, past which it throws InputError.
class GrammarConstraint final : public coordinator::Constraint {
 public:
  GrammarConstraint(const grammar::Matcher& start, std::vector<std::uint32_t> mask)
      : matcher_(start), mask_(std::move(mask)) {}

  // Accepts the token if the grammar allows it, and is used only before take_over(). It is quick, since it
  // needs no mask. If even this runs past its budget, the token is refused, the constraint is broken, and
  // take_over() throws.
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
  std::optional<Token> prepared_;  // A token that the matcher has accepted, though the reply has not yet.
  std::vector<std::uint32_t> next_mask_;
  std::string problem_;
};

}  // namespace millrace::api
