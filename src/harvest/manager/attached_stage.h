#pragma once

#include "harvest/client/board.h"
#include "harvest/manager/records.h"
#include "harvest/policy/governor.h"

namespace millrace::harvest {

// The manager's side of one stage's board: its governor, and its view for placement and for reports.
class AttachedStage {
 public:
  // Throws Error if `board_file` is not a board of this version.
  AttachedStage(Descriptor board_file, pid_t process, double default_budget);

  [[nodiscard]] const SharedBoard& board() const { return board_; }
  [[nodiscard]] const StageInfo& info() const { return info_; }
  [[nodiscard]] std::string name() const;
  [[nodiscard]] double attached_s() const { return attached_s_; }

  // A stage that has ended is kept until its tasks have left.
  void end();
  [[nodiscard]] bool ended() const { return ended_; }
  // Whether the stage's process is alive. The connection cannot tell, since a forked child may hold it open
  // after the stage has died.
  [[nodiscard]] bool process_exists() const;

  void govern(double now_s);
  void note_free_memory(double bytes);

  // Describes the stage for placement, with no residents, capacity or memory filled in.
  [[nodiscard]] Site site() const;
  [[nodiscard]] StageRecord record() const;

 private:
  [[nodiscard]] std::span<const Label> labels() const;

  SharedBoard board_;
  StageInfo info_;
  pid_t process_;
  double budget_;
  Governor governor_;
  Ledger ledger_;
  double attached_s_;
  double governed_s_ = attached_s_;
  double queued_s_;
  double window_s_ = 0;
  double window_delay_s_ = 0;
  bool ended_ = false;
};

}  // namespace millrace::harvest
