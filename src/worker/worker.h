#pragma once

#include <list>

#include "worker/membership.h"

namespace millrace::worker {

// Offers one device to a coordinator, for each of its models. Use it on its loop's thread only, and destroy
// it only once the loop has stopped. What ends it for good, such as a wrong token, comes out of the loop as
// an Error.
class Worker {
 public:
  Worker(wire::Loop& loop, Options options, const wire::Key& key, std::function<void()> on_finished);
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  ~Worker();

  // Asks the coordinator to move its work elsewhere, and finishes when it has.
  void drain();

 private:
  Membership& add_membership();
  void follow(const std::vector<std::string>& models);
  void ended(const std::string& cause);

  Options options_;
  std::function<void()> on_finished_;
  bool draining_ = false;
  PeerPort port_;
  Compute compute_;
  Premises premises_;
  // None is ever destroyed before the worker is: one whose model has gone waits for another.
  std::list<Membership> memberships_;
};

}  // namespace millrace::worker
