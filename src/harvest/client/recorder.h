#pragma once

#include <mutex>
#include <string_view>
#include <vector>

#include "harvest/client/board.h"
#include "harvest/client/relay.h"

namespace millrace::harvest {

// An event that the stage reports: the start of a bubble, the end of one, or the end of a training step.
struct Mark {
  enum class Kind { kLearned, kTimed, kOpenEnded, kEnd, kStepEnd };

  Kind kind = Kind::kEnd;
  int label = 0;
  double length_s = 0;     // The bubble's length, if `kind` is kTimed.
  bool in_stream = false;  // Whether the mark comes through a CUDA stream, which waits for it.
};

// The stage's side of its board: turns marks into published bubbles, and learns from them. Thread-safe, as
// the CUDA driver delivers marks on a thread of its own.
class Recorder {
 public:
  explicit Recorder(const StageInfo& info);

  // Returns the index of the label with this name, and adds the label if it is new. Once the board is full,
  // new names share its last label, which is never forecast.
  int label(std::string_view name);
  void apply(const Mark& mark);

  [[nodiscard]] const SharedBoard& board() const { return board_; }
  [[nodiscard]] DeviceKind kind() const { return kind_; }

 private:
  struct Learned {
    std::string name;
    double expected_s = 0;
    std::uint64_t last_number = 0;
    BubbleForecast forecast;
    StretchMeter stretch;
    TransferMeter transfer;
  };

  void begin(const Mark& mark, double now_s);
  void end(double now_s);
  void end_step(double now_s);
  void charge_stretch(const Bubble& last, double busy_s);
  void charge(double delay_s);
  void publish_longest();

  SharedBoard board_;
  DeviceKind kind_;
  double latency_budget_s_;
  std::optional<Relay> relay_;
  std::mutex mutex_;
  std::vector<Learned> labels_;
  int last_label_ = 0;
  Bubble bubble_;
  bool meters_transfer_ = false;  // Whether a TransferMeter measures `bubble_`.
  bool is_offered_ = false;       // Whether `bubble_` is metered and a task could use it when it began.
  double bubble_end_s_ = 0;
  double drain_s_ = 0;
  StepTimes step_times_;
  double step_start_s_ = 0;
  double step_start_harvested_s_ = 0;
};

}  // namespace millrace::harvest
