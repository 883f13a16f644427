#pragma once

#include <cstdint>
#include <map>
#include <tuple>

#include "schedule/messages.h"

namespace millrace::schedule {

// Where a request stands among the others.
struct QueuePosition {
  Claim claim;
  std::uint64_t arrival = 0;
};

// Decides which waiting request goes next. Users get equal numbers of tokens while they all want more, as
// with Sheng et al.'s virtual token counter. One user's requests go by priority and then by arrival, and
// batch work comes after all others.
class RequestQueue {
 public:
  // A request is open from its arrival to its end, and may wait several times in between.
  void open(const Claim& claim);
  void close(const Claim& claim);
  void push(const QueuePosition& standing, RequestId request, int tokens);
  void erase(const QueuePosition& standing);  // Does nothing if the request is not waiting.
  void clear();
  void charge(const Claim& claim, int tokens);

  [[nodiscard]] std::optional<RequestId> front() const;
  // size(), empty() and tokens() count batch work only while no interactive request is open.
  [[nodiscard]] std::size_t size() const { return counted().requests; }
  [[nodiscard]] bool empty() const { return size() == 0; }
  [[nodiscard]] std::int64_t tokens() const { return counted().tokens; }

  [[nodiscard]] int open_interactive() const { return interactive_.open; }
  [[nodiscard]] bool has_batch_work() const { return batch_.open > 0; }
  // Whether any request could have to give way to another.
  [[nodiscard]] bool is_contested() const;
  // Whether `other` gives up its compute and KV for the prompt of `own`.
  [[nodiscard]] bool outranks(const Claim& own, const Claim& other) const;
  // Whether `own` outranks the requests of some other user.
  [[nodiscard]] bool faces_flood(const Claim& own) const;
  // Whether `own` gives up its KV before `other`. Batch work goes first, then the user who has been served
  // the most, then the younger request.
  [[nodiscard]] bool is_behind(const QueuePosition& own, const QueuePosition& other) const;

 private:
  struct Waiting {
    RequestId request;
    int tokens;
  };
  // Waiting requests, ordered by priority and then by arrival.
  using Line = std::map<std::tuple<int, std::uint64_t>, Waiting>;
  struct User {
    std::int64_t served = 0;
    int open = 0;
    Line line;

    [[nodiscard]] bool outranks(const User& heavy) const;
  };
  struct Sums {
    int open = 0;
    std::size_t requests = 0;
    std::int64_t tokens = 0;
  };

  [[nodiscard]] const Sums& counted() const { return interactive_.open > 0 ? interactive_ : batch_; }
  Sums& sums_of(const Claim& claim) { return claim.is_batch ? batch_ : interactive_; }
  Line& line_of(const Claim& claim) { return claim.is_batch ? batch_line_ : users_[claim.user].line; }

  std::map<std::uint32_t, User> users_;
  Line batch_line_;
  Sums interactive_;
  Sums batch_;
  int active_users_ = 0;
  int with_priority_ = 0;
};

}  // namespace millrace::schedule
