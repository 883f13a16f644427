#pragma once

#include <functional>
#include <memory>
#include <vector>

namespace boost::asio {
class io_context;
}

namespace millrace::wire {

using Task = std::function<void()>;

// An event loop for one thread. It keeps Asio's headers, which are slow to compile, out of its users.
class Loop {
 public:
  Loop();
  ~Loop();

  void run();  // Runs until stop(). An exception from a handler propagates to the caller.
  void run_one();
  void stop();           // From any thread.
  void post(Task task);  // From any thread.
  void on_signals(const std::vector<int>& signals, std::function<void(int)> handler);

  boost::asio::io_context& context();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

// Asks the kernel to run this thread promptly when it wakes, even on a core that is computing: a batch that
// waits to be passed on leaves the next stage idle. Needs no privilege, and Linux 6.12 to have any effect.
void wake_promptly();
// Has the calling thread wait for its turn when it wakes, and take about a tenth of a busy core.
void wake_patiently();

// Runs a task on the loop after a delay. The task never runs after cancel(), another after() or the timer's
// destruction.
class Timer {
 public:
  explicit Timer(Loop& loop);
  Timer(const Timer&) = delete;
  Timer& operator=(const Timer&) = delete;
  ~Timer();

  void after(double seconds, Task task);
  void cancel();

 private:
  struct State;
  std::shared_ptr<State> state_;
};

// A thread for work that would block a loop. Tasks run in order and must not throw. Destruction waits for
// the running task and drops the rest.
class Background {
 public:
  Background();
  ~Background();

  void post(Task task);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace millrace::wire
