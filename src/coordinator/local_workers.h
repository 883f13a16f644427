#pragma once

#include <sys/types.h>

#include <map>
#include <string>
#include <vector>

#include "wire/loop.h"

namespace millrace::coordinator {

// The worker processes that `serve` starts on its own machine. One that crashes is started again; all end
// with this object or this process. Use it on its loop's thread only.
class LocalWorkers {
 public:
  // `arguments` follow the program's name, for each worker. The token goes in their environment.
  LocalWorkers(wire::Loop& loop, const std::vector<std::vector<std::string>>& arguments,
               const std::string& token);
  LocalWorkers(const LocalWorkers&) = delete;
  LocalWorkers& operator=(const LocalWorkers&) = delete;
  ~LocalWorkers();

 private:
  void start(std::vector<std::string> command);
  void reap();

  std::vector<std::string> environment_;
  std::map<pid_t, std::vector<std::string>> running_;
  std::vector<std::vector<std::string>> crashed_;
  wire::Timer restart_;
};

}  // namespace millrace::coordinator
