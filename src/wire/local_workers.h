#pragma once

#include <sys/types.h>

#include <map>
#include <string>
#include <vector>

#include "wire/loop.h"

namespace millrace::wire {

// The worker processes that this process starts. They die with this process, and a worker that crashes is
// started again. Use this class on its loop's thread only.
class LocalWorkers {
 public:
  // Once all workers have exited, `on_done` gets the lowest of their exit statuses.
  LocalWorkers(Loop& loop, const std::vector<std::vector<std::string>>& arguments, const std::string& token,
               std::function<void(int status)> on_done = {});
  LocalWorkers(const LocalWorkers&) = delete;
  LocalWorkers& operator=(const LocalWorkers&) = delete;
  ~LocalWorkers();

  void add(std::vector<std::string> arguments);
  // Asks the worker that was started with these arguments to drain, and does not start it again.
  void remove(std::vector<std::string> arguments);
  // Passes the signal on. No worker is started again after it.
  void stop(int signal);

 private:
  void start(std::vector<std::string> command);
  void reap();

  std::vector<std::string> environment_;
  // Each running worker's command. remove() empties the command, so that the worker is not started again.
  std::map<pid_t, std::vector<std::string>> running_;
  std::vector<std::vector<std::string>> crashed_;
  Timer restart_;
  std::function<void(int)> on_done_;
  int least_status_ = 255;
  bool stopping_ = false;
};

// Runs the worker's program to its end, and returns whether it succeeded. Any thread may call this.
bool run_worker(std::vector<std::string> arguments);

}  // namespace millrace::wire
