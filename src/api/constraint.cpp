#include "api/constraint.h"

#include "base/budget.h"

namespace millrace::api {
namespace {

constexpr double kMaskSeconds = 2;
// Following a token runs on the thread that schedules the cluster, so its budget is short.
constexpr double kFollowingSeconds = 0.1;

}  // namespace

bool GrammarConstraint::follow(Token token) try {
  const Budget budget({kFollowingSeconds});
  return matcher_.accept(token);
} catch (const std::exception& error) {
  problem_ = error.what();
  return false;
}

void GrammarConstraint::take_over() {
  if (is_broken()) throw InputError("{}", problem_);
  const Budget budget({kMaskSeconds});
  mask_ = matcher_.allowed();
}

void GrammarConstraint::prepare(Token token) {
  const std::lock_guard lock(mutex_);
  if (prepared_ == token || !problem_.empty()) return;
  try {
    const Budget budget({kMaskSeconds});
    if (std::exchange(prepared_, token)) matcher_.undo_token();
    if (!matcher_.accept(token)) throw InputError("the model chose a token that it does not allow");
    next_mask_ = matcher_.allowed();
  } catch (const std::exception& error) {
    problem_ = error.what();
  }
}

void GrammarConstraint::accept(Token token) {
  prepare(token);
  const std::lock_guard lock(mutex_);
  if (!problem_.empty()) throw InputError("{}", problem_);
  prepared_.reset();
  mask_.swap(next_mask_);
}

}  // namespace millrace::api
