#pragma once

#include <deque>

#include "coordinator/member.h"

namespace millrace::coordinator {

struct Event {
  double unix_s = 0;
  std::string kind;  // joined, lost, left, refused, planned or draining
  std::string worker;
  std::string detail;
};

// Empty if the measurement failed or makes no sense.
std::optional<cluster::Link> link_in(const wire::ProbedT& probed);

// Who is in the cluster, and how they are linked.
class Roster {
 public:
  explicit Roster(const Environment& environment) : environment_(environment) {}

  // Null, with the worker told why, if it cannot join.
  Member* admit(std::unique_ptr<Line> line, wire::JoinT join);
  // Records it as an event of that kind.
  void remove(MemberId id, const std::string& kind, const std::string& cause);

  [[nodiscard]] std::map<MemberId, Member>& members() { return members_; }
  [[nodiscard]] const std::map<MemberId, Member>& members() const { return members_; }
  [[nodiscard]] Member* find_instance(std::uint64_t instance);
  [[nodiscard]] Member* holder(StageId stage);  // Null unless the stage is being served.
  [[nodiscard]] const Member* holder(StageId stage) const;
  void set_serving(Member& member, std::optional<HeldStage> stage);

  // Stores the member's costs and has its links measured. Throws Error if they make no sense.
  void measured(Member& member, const wire::MeasuredT& measured);
  void probe(Member& from, MemberId to, bool planning_waits);
  // Whether planning has something new to consider.
  bool probed(Member& member, const wire::ProbedT& probed);
  void link_broke(Member& from, const Member& to, const std::string& error);
  void probe_broken_links();
  // Whether a measurement that could change the plan is about to come in.
  [[nodiscard]] bool is_measuring() const;
  // That, or a member's allotment.
  [[nodiscard]] bool is_settling() const;

  void record(const std::string& kind, const std::string& worker, const std::string& detail);
  [[nodiscard]] const std::deque<Event>& events() const { return events_; }

 private:
  [[nodiscard]] bool name_is_taken(const std::string& name) const;
  [[nodiscard]] std::optional<wire::RefusedT> objection(const wire::JoinT& join) const;

  const Environment& environment_;
  std::map<MemberId, Member> members_;
  std::map<StageId, MemberId> holders_;
  MemberId next_id_ = 1;
  std::deque<Event> events_;
  std::deque<std::pair<double, std::string>> recent_losses_;
};

}  // namespace millrace::coordinator
