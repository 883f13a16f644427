#pragma once

#include <functional>
#include <vector>

#include "plan/plan.h"

// A long context takes memory that could have made the model faster. `plan` and `serve` both choose it here.
namespace millrace::tune {

inline constexpr int kLeastContextTokens = 2048;

// The contexts worth trying, the longest first: `longest`, then the powers of two and the lengths halfway
// between them, down to `least`.
std::vector<int> contexts_down_from(int longest, int least = kLeastContextTokens);

// Chooses among contexts that all fit, the longest first. Halving the context must make the model 41% faster,
// or 10% for a context over 131,072 tokens, which few requests need.
int choose_context(const std::vector<int>& contexts, plan::Objective objective,
                   const std::function<plan::Problem(int context)>& problem_with);

}  // namespace millrace::tune
