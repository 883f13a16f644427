#pragma once

#include <cstdint>
#include <map>
#include <memory>

#include "wire/loop.h"

namespace millrace::wire {

// The coordinator and each worker are told this often that time has passed. They count their timeouts in such
// ticks, and not by the clock, so a process that was itself paused does not take its peers for lost.
inline constexpr double kTickS = 0.25;

// Supplies the time, threads and random numbers to code that uses none of them directly. The same events then
// lead to the same actions, in a server and in a seeded test.
class Executor {
 public:
  virtual ~Executor() = default;

  [[nodiscard]] virtual double now_s() const = 0;  // From any thread.
  virtual std::uint64_t random_id() = 0;
  // Runs the task on the event loop, after the event in hand. Any thread may call this.
  virtual void post(Task task) = 0;
  // Runs `work` off the loop, and then posts the task that it returns. Work with the same `lane` runs in
  // order. `work` must not throw, nor use state that the loop may change meanwhile.
  virtual void offload(int lane, std::function<Task()> work) = 0;
};

// The real executor, with a thread for each lane. Destroy it only once its loop has stopped.
class ThreadExecutor final : public Executor {
 public:
  explicit ThreadExecutor(Loop& loop) : loop_(loop) {}

  [[nodiscard]] double now_s() const override;
  std::uint64_t random_id() override;
  void post(Task task) override { loop_.post(std::move(task)); }
  void offload(int lane, std::function<Task()> work) override;
  // Waits for the work that is running, and drops the rest.
  void stop() { lanes_.clear(); }

 private:
  Loop& loop_;
  double released_s_ = 0;  // When freed memory was last given back to the system.
  std::map<int, Background> lanes_;
};

// Posts and offloads for an owner that may be destroyed meanwhile. Tasks that would reach the loop after that
// are dropped.
class TaskScope {
 public:
  explicit TaskScope(Executor& executor) : executor_(executor) {}

  void post(Task task) { executor_.post(guarded(alive_, std::move(task))); }
  void offload(int lane, std::function<Task()> work) {
    executor_.offload(
        lane, [alive = std::weak_ptr(alive_), work = std::move(work)] { return guarded(alive, work()); });
  }

 private:
  static Task guarded(std::weak_ptr<char> alive, Task task) {
    return [alive = std::move(alive), task = std::move(task)] {
      if (!alive.expired()) task();
    };
  }

  Executor& executor_;
  std::shared_ptr<char> alive_ = std::make_shared<char>();
};

}  // namespace millrace::wire
