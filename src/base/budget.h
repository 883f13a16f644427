#pragma once

#include <cstdint>
#include <functional>

#include "base/error.h"

namespace millrace {

class OverBudget : public InputError {
 public:
  using InputError::InputError;
};

// Limits the work that this thread does for one request, for as long as it lives.
class Budget {
 public:
  struct Limits {
    double seconds = 0;       // Of this thread's processor time.
    std::uint64_t bytes = 0;  // By which the process may grow meanwhile; 0 for any.
    std::function<bool()> unwanted;
  };

  explicit Budget(Limits limits);
  Budget(const Budget&) = delete;
  Budget& operator=(const Budget&) = delete;
  ~Budget();

  // Cheap enough for inner loops. Throws OverBudget, and from then on always does, so that a library which
  // catches it cannot go on. Does nothing on a thread without a budget.
  static void check();
  static void check_now();  // For a loop with long steps.

 private:
  void measure();

  Limits limits_;
  Budget* outer_;
  double start_s_;
  double weighed_s_ = 0;
  std::uint64_t start_bytes_;
  unsigned calls_ = 0;
  std::string excess_;
};

}  // namespace millrace
