#pragma once

#include <array>
#include <cstdint>

namespace millrace::harvest {

// The latest few measurements of one duration.
class History {
 public:
  static constexpr int kCapacity = 16;

  void add(double seconds);
  void keep_latest(int count);

  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] double latest(int age = 0) const { return samples_[size_ - 1 - age]; }
  // Interpolated; `share` 0 is the least sample and 1 the greatest. Zero while empty.
  [[nodiscard]] double quantile(double share) const;

 private:
  std::array<double, kCapacity> samples_{};  // The samples, oldest first.
  std::array<double, kCapacity> sorted_{};
  int size_ = 0;
};

// How long the next bubble with one label can be trusted to last.
class BubbleForecast {
 public:
  // An overrun costs less where the kernel preempts side work, so the forecast is bolder there.
  explicit BubbleForecast(bool preemptive = false);

  void observe(double seconds);
  // Returns the forecast, which is zero before the first observation. `caution`, from 0 to 1, comes from the
  // Governor and shortens the forecast.
  [[nodiscard]] double expected_s(double caution = 0) const;

 private:
  double quantile_;
  History lengths_;
};

// Work that a frozen process had already queued on a GPU cannot be timed directly. It shows as a longer
// stretch of the stage's own work after the bubble, which this measures for one label.
class StretchMeter {
 public:
  // Returns the delay to blame on side work, which is zero unless `disturbed`.
  double observe(double busy_s, bool disturbed);

 private:
  History undisturbed_;
};

// A running mean and its uncertainty (Welford's method).
struct Moments {
  std::uint64_t count = 0;
  double mean = 0;
  double squares = 0;

  void add(double value);
  [[nodiscard]] double variance_of_mean() const;
};

// On a GPU, a stage waits in a kernel that spins and then copies what has arrived. Side work that shares the
// GPU with that copy makes the bubble itself longer, which no overrun shows. So now and then a bubble is
// withheld from side work, and compared with the one before it. This does that for one label.
class TransferMeter {
 public:
  // Whether the next bubble should be withheld.
  [[nodiscard]] bool wants_control() const;
  // Records a bubble, where `offered` says whether side work could run in it. Returns the delay to blame on
  // side work.
  double observe(double length_s, bool offered);

 private:
  [[nodiscard]] bool is_surprise(double difference_s) const;

  Moments lengthening_;
  double last_offered_s_ = 0;
  double last_control_s_ = 0;
  int offered_in_a_row_ = 0;
  // The number of offered bubbles that came before there was an estimate, and are not yet charged.
  int uncharged_ = 0;
};

}  // namespace millrace::harvest
