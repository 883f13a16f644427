#pragma once

#include <list>
#include <map>
#include <set>

#include "base/random.h"
#include "wire/connection.h"
#include "wire/executor.h"

// Simulated time, processes and sockets, in which every delay is drawn from a seed.
namespace millrace::toy {

class Process;

class World {
 public:
  explicit World(std::uint64_t seed) : random(seed) {}
  World(const World&) = delete;
  World& operator=(const World&) = delete;

  [[nodiscard]] double now_s() const { return now_s_; }
  void at(double time_s, wire::Task task);
  void step();  // Runs the next task.
  void clear_agenda();
  double draw_s(double most_s);  // Mostly far less than that.
  bool one_in(int odds) { return random.below(odds) == 0; }

  // Whether packets can pass between two processes that are awake.
  [[nodiscard]] bool are_linked(const std::string& a, const std::string& b) const {
    return !cuts.contains(std::minmax(a, b));
  }

  Random random;
  std::map<std::string, std::uint64_t> tally;
  std::map<std::string, std::shared_ptr<Process>> processes;  // Those that live, by address.
  std::multiset<std::pair<std::string, std::string>> cuts;

 private:
  struct Appointment {
    double time_s;
    std::uint64_t number;
    wire::Task task;
  };

  double now_s_ = 0;
  std::uint64_t appointments_ = 0;
  std::vector<Appointment> agenda_;  // A heap.
};

// One process, with its loop, its threads and its sockets.
class Process final : public wire::Executor, public std::enable_shared_from_this<Process> {
 public:
  using Accept = std::function<void(std::unique_ptr<wire::Connection>, wire::Message& first)>;

  static std::shared_ptr<Process> start(World& world, const std::string& address);
  Process(World& world, std::string address) : world_(world), address_(std::move(address)) {}

  [[nodiscard]] double now_s() const override { return world_.now_s(); }
  std::uint64_t random_id() override { return world_.random.next(); }
  void post(wire::Task task) override { at(now_s(), std::move(task)); }
  void offload(int lane, std::function<wire::Task()> work) override;
  // The task runs then, or once the process wakes, or never if it has ended.
  void at(double time_s, wire::Task task);
  void tick_with(wire::Task tick);

  void listen(Accept accept) { accept_ = std::move(accept); }
  std::unique_ptr<wire::Connection> connect(const std::string& address, wire::Connection::Handlers handlers);
  [[nodiscard]] bool can_reach(const std::string& address) const;

  // The process stands still, as when its machine sleeps. Its peers notice the silence.
  void freeze(double seconds);
  // The connections that have nobody at their far end, or no link to it, fall silent.
  void notice_silence();
  void reset_one_connection();
  // Unless its machine has lost power, its peers see its connections close when their owner is destroyed.
  void end(bool loses_power);

  [[nodiscard]] bool is_awake() const { return is_alive_ && !is_frozen_; }
  [[nodiscard]] bool is_alive() const { return is_alive_; }
  [[nodiscard]] const std::string& address() const { return address_; }

  double longest_work_s = 1;  // That offloaded work takes.

 private:
  struct Socket;
  class Handle;

  void run_tick();

  World& world_;
  std::string address_;
  bool is_alive_ = true;
  bool is_frozen_ = false;
  bool has_lost_power_ = false;
  std::vector<wire::Task> backlog_;  // What fell due while it was frozen.
  std::map<int, double> lanes_free_s_;
  wire::Task tick_;
  Accept accept_;
  std::list<std::shared_ptr<Socket>> sockets_;  // The open ones.
};

}  // namespace millrace::toy
