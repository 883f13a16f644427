#pragma once

#include <map>

#include "coordinator/library.h"
#include "coordinator/pool.h"
#include "wire/channel.h"

namespace millrace::coordinator {

// The listener that workers connect to, with the Pool on the real clock and threads. It serves weights, pings
// and inspections itself, and hands the pool the workers that join. Use it on its loop's thread only, and
// destroy it only once the loop has stopped.
class ClusterPort {
 public:
  // Listens at once, or throws Error. `describe` gives the body of /cluster.
  ClusterPort(wire::Loop& loop, const wire::Key& key, const wire::Address& address,
              const PoolOptions& options, std::function<std::string()> describe);

  [[nodiscard]] Pool& pool() { return pool_; }
  // Lets workers fetch the library's parts for as long as the library exists.
  void offer(std::weak_ptr<const Library> library) { libraries_.push_back(std::move(library)); }

  [[nodiscard]] wire::Address public_address() const;  // Where a worker on another machine would join.
  [[nodiscard]] wire::Address local_address() const;   // Where a worker on this machine would join.

 private:
  void adopt(std::unique_ptr<wire::Channel> channel);
  void handle(std::uint64_t visitor, wire::Message& message);
  [[nodiscard]] wire::InspectionT inspect() const;
  void tick();

  wire::Loop& loop_;
  std::function<std::string()> describe_;
  std::vector<std::weak_ptr<const Library>> libraries_;
  wire::ThreadExecutor executor_{loop_};
  Pool pool_;
  // The connections that have not sent a Join, such as those for weights, pings and inspections.
  std::map<std::uint64_t, std::unique_ptr<wire::Channel>> visitors_;
  std::uint64_t next_visitor_ = 0;
  wire::Listener listener_;
  wire::Timer ticker_;
};

}  // namespace millrace::coordinator
