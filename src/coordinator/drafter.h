#pragma once

#include <optional>
#include <string>
#include <vector>

#include "sample/params.h"
#include "schedule/messages.h"

namespace millrace::coordinator {

struct DraftOrder {
  schedule::RequestId request = 0;
  std::vector<Token> tokens;  // To go on from.
  int certain = 0;            // So many of them are no guesses.
  int count = 0;
  sample::Params sampling;
  std::optional<std::string> cache_group;  // As in schedule::Submit.
};

// Whatever guesses a reply's next tokens on the coordinator's machine. One thread calls it, off the loop.
class Drafter {
 public:
  virtual ~Drafter() = default;

  // Fills in the guesses and their time. It should give up soon after `is_wanted` turns false. Throws Error.
  virtual schedule::Drafted guess(const DraftOrder& order, const std::function<bool()>& is_wanted) = 0;
};

}  // namespace millrace::coordinator
