#pragma once

#include <algorithm>

namespace millrace::harvest {

// Holds the delay that side tasks cause a stage under a share of its time. The stage earns credit as time
// passes and spends it on delays. Low credit shortens the forecasts; debt stops side work until it is repaid.
// So over any T seconds the delay is at most budget * (T + kWindowS), plus the overrun that caused the debt.
class Governor {
 public:
  static constexpr double kWindowS = 30;

  explicit Governor(double budget) : budget_(budget), credit_s_(budget * kWindowS) {}

  void update(double elapsed_s, double delay_s) {
    credit_s_ = std::min(credit_s_ + budget_ * elapsed_s - delay_s, budget_ * kWindowS);
  }

  [[nodiscard]] double caution() const {
    return std::clamp(1 - 2 * credit_s_ / (budget_ * kWindowS), 0.0, 1.0);
  }
  [[nodiscard]] bool holding() const { return credit_s_ < 0; }

 private:
  double budget_;
  double credit_s_;
};

}  // namespace millrace::harvest
