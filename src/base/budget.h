#pragma once

#include <cstdint>
#include <functional>

#include "base/error.h"

namespace millrace {

class OverBudget : public InputError {
 public:
  using InputError::InputError;
};

// Limits the work that this thread does for one request, for as long as the Budget lives.
class Budget {
 public:
  struct Limits {
    double seconds = 0;       // The processor time that this thread may use.
    std::uint64_t bytes = 0;  // How much the process may grow meanwhile; 0 means no limit.
    std::function<bool()> unwanted;
  };

  explicit Budget(Limits limits);
  Budget(const Budget&) = delete;
  Budget& operator=(const Budget&) = delete;
  ~Budget();

  // Throws OverBudget if a limit has been passed, and from then on always does, so that a library which
  // catches the error cannot go on. The check is cheap enough for inner loops, and does nothing on a thread
  // without a budget.
  static void check();
  static void check_now();  // Checks the limits at once, for a loop with long steps.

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
