#include "harvest/policy/history.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace millrace::harvest {
namespace {

// Three bubbles in four outlast the forecast. The last step rarely ends right at it, so far fewer are
// overrun.
constexpr double kBubbleQuantile = 0.25;
constexpr double kPreemptedBubbleQuantile = 0.75;

// A length this many times off the median, twice running, means that the job has changed.
constexpr double kChangeRatio = 1.33;

// Until there are kLeastComparisons comparisons, every other bubble is withheld. After that, one in
// kBubblesPerControl is withheld, and so is the next bubble after a surprise.
constexpr std::uint64_t kLeastComparisons = 4;
constexpr int kBubblesPerControl = 32;
// A difference of this many standard deviations is a surprise. The deviation counts as at least a hundredth
// of the bubble.
constexpr double kSurprise = 5;

}  // namespace

void History::add(double seconds) {
  if (size_ == kCapacity) {
    std::shift_left(std::ranges::lower_bound(sorted_, samples_.front()), sorted_.end(), 1);
    std::shift_left(samples_.begin(), samples_.end(), 1);
    --size_;
  }
  int place = size_;
  for (; place > 0 && sorted_[place - 1] > seconds; --place) sorted_[place] = sorted_[place - 1];
  sorted_[place] = samples_[size_++] = seconds;
}

void History::keep_latest(int count) {
  if (count >= size_) return;
  std::shift_left(samples_.begin(), samples_.begin() + size_, size_ - count);
  size_ = count;

  sorted_ = samples_;
  std::sort(sorted_.begin(), sorted_.begin() + size_);
}

double History::quantile(double share) const {
  if (size_ == 0) return 0;
  const double place = std::clamp(share, 0.0, 1.0) * (size_ - 1);
  const int below = static_cast<int>(place);
  const int above = std::min(below + 1, size_ - 1);
  return sorted_[below] + (place - below) * (sorted_[above] - sorted_[below]);
}

BubbleForecast::BubbleForecast(bool preemptive)
    : quantile_(preemptive ? kPreemptedBubbleQuantile : kBubbleQuantile) {}

void BubbleForecast::observe(double seconds) {
  const double median = lengths_.quantile(0.5);
  lengths_.add(seconds);
  if (lengths_.size() < 3) return;
  const double before = lengths_.latest(1);
  const bool shrank = std::max(seconds, before) * kChangeRatio < median;
  const bool grew = std::min(seconds, before) > median * kChangeRatio;
  if (shrank || grew) lengths_.keep_latest(2);
}

double BubbleForecast::expected_s(double caution) const {
  if (lengths_.size() == 0) return 0;
  // A few samples say little about the spread, so they are discounted.
  const double doubt = 0.06 / (lengths_.size() * lengths_.size()) + 0.1 * caution;
  return lengths_.quantile(quantile_ * (1 - caution)) * (1 - doubt);
}

double StretchMeter::observe(double busy_s, bool disturbed) {
  if (!disturbed) {
    undisturbed_.add(busy_s);
    return 0;
  }
  if (undisturbed_.size() == 0) return 0;
  const double usual_s = undisturbed_.quantile(0.5);
  const double noise_s = undisturbed_.quantile(1) - usual_s + 0.1 * usual_s / undisturbed_.size();
  return busy_s > usual_s + noise_s ? busy_s - usual_s : 0;
}

void Moments::add(double value) {
  const double off = value - mean;
  mean += off / static_cast<double>(++count);
  squares += off * (value - mean);
}

double Moments::variance_of_mean() const {
  return count < 2 ? 0 : squares / static_cast<double>((count - 1) * count);
}

bool TransferMeter::is_surprise(double difference_s) const {
  const double deviation_s =
      std::sqrt(lengthening_.variance_of_mean() * static_cast<double>(lengthening_.count));
  return std::abs(difference_s - lengthening_.mean) >
         kSurprise * std::max(deviation_s, last_control_s_ / 100);
}

bool TransferMeter::wants_control() const {
  const bool is_unsure =
      lengthening_.count < kLeastComparisons || is_surprise(last_offered_s_ - last_control_s_);
  return offered_in_a_row_ >= (is_unsure ? 1 : kBubblesPerControl - 1);
}

double TransferMeter::observe(double length_s, bool offered) {
  if (offered) {
    last_offered_s_ = length_s;
    ++offered_in_a_row_;
    ++uncharged_;
    if (lengthening_.count < kLeastComparisons) return 0;
    // A difference that could be noise is not charged.
    const bool is_real = lengthening_.mean > 2 * std::sqrt(lengthening_.variance_of_mean());
    return std::exchange(uncharged_, 0) * (is_real ? lengthening_.mean : 0);
  }
  if (std::exchange(offered_in_a_row_, 0) == 0) return 0;
  last_control_s_ = length_s;
  // The task or the job has changed, so the earlier comparisons no longer hold.
  if (lengthening_.count >= kLeastComparisons && is_surprise(last_offered_s_ - length_s)) lengthening_ = {};
  // Old comparisons count for less and less, so that a smaller change shows too.
  if (lengthening_.count == 3 * kLeastComparisons)
    lengthening_ = {lengthening_.count / 2, lengthening_.mean, lengthening_.squares / 2};
  lengthening_.add(last_offered_s_ - length_s);
  return 0;
}

}  // namespace millrace::harvest
