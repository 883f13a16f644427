#pragma once

#include <array>
#include <map>

#include "coordinator/library.h"
#include "coordinator/pool.h"
#include "wire/channel.h"

namespace millrace::coordinator {

// The pool's real surroundings: the cluster port, the clock and threads. It serves weights, pings and
// inspections itself, and hands the pool the workers that join. Use it on its loop's thread only, and destroy
// it only once the loop has stopped.
class Reception final : private Environment {
 public:
  // Listens at once, or throws Error. `describe` gives the body of /cluster.
  Reception(wire::Loop& loop, const wire::Key& key, const wire::Address& address,
            std::function<std::string()> describe);

  [[nodiscard]] Pool& pool() { return pool_; }
  // Workers can fetch its parts for as long as it lives.
  void offer(std::weak_ptr<const Library> library) { libraries_.push_back(std::move(library)); }

  // Where a worker on another machine would join, or one on this machine.
  [[nodiscard]] wire::Address public_address() const;
  [[nodiscard]] wire::Address local_address() const;

 private:
  [[nodiscard]] double now_s() const override;
  void post(Task task) override { loop_.post(std::move(task)); }
  void offload(Work kind, std::function<Task()> work) override;
  [[nodiscard]] plan::Outcome answer(const Question& question) const override { return decide(question); }

  void adopt(std::unique_ptr<wire::Channel> channel);
  void handle(std::uint64_t visitor, wire::Message& message);
  void seat(std::unique_ptr<wire::Channel> channel, wire::JoinT join);
  [[nodiscard]] wire::InspectionT inspect() const;
  void tick();

  wire::Loop& loop_;
  std::function<std::string()> describe_;
  std::vector<std::weak_ptr<const Library>> libraries_;
  Pool pool_{*this};
  std::map<std::uint64_t, std::unique_ptr<wire::Channel>> visitors_;
  std::uint64_t next_visitor_ = 0;
  wire::Listener listener_;
  wire::Timer ticker_;
  std::array<wire::Background, 3> helpers_;  // By Work.
  std::array<wire::Background, 4>
      readers_;  // A visitor always has the same, which keeps its answers in order.
};

}  // namespace millrace::coordinator
