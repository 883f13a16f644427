#pragma once

#include <optional>

#include "api/batches/store.h"
#include "api/http.h"
#include "api/transport.h"
#include "wire/loop.h"

namespace millrace::api {

// Keeps a window of each open batch's lines in the cluster, and stores their answers. A line is answered once
// its result is stored, so one that was running when the server died simply runs again. The store has a
// thread of its own; use the class on the io_context's.
class BatchRunner {
 public:
  struct Hooks {
    std::function<bool(const std::string& model)> is_ready;
    std::function<void(const BatchStore::Open& batch, std::string body, const std::shared_ptr<Exchange>&)>
        run;
  };

  // The file is not made until a client needs it.
  BatchRunner(fs::path path, Transport& transport, Hooks hooks);

  // Answers the exchange with what `work` returns or throws.
  void answer_with(const std::shared_ptr<Exchange>& exchange, std::string_view content_type,
                   std::function<std::string(BatchStore&)> work);
  // Starts lines that were waiting for their model. Call it about once a second.
  void tick();
  // Gives up the lines that are running, and starts no other.
  void stop();

  [[nodiscard]] const std::string& overview() const { return overview_; }  // As JSON.

 private:
  class LineExchange;
  struct Running {
    std::string body;
    std::shared_ptr<LineExchange> exchange;  // Null while it waits to be tried.
    int failures = 0;
  };
  struct Window {
    BatchStore::Open batch;
    std::int64_t last_line = 0;  // That was read from the store.
    std::map<std::int64_t, Running> lines;
  };
  using Windows = std::map<std::string, Window>;

  BatchStore& store();  // On its thread.
  void refill();
  void take(Windows fresh);
  void start_lines(Window& window);
  void ended(const std::string& batch, std::int64_t line, int status, std::string body);

  fs::path path_;
  Transport& transport_;
  Hooks hooks_;
  Windows windows_;
  std::vector<BatchStore::Answer> answers_;  // Not yet stored.
  std::string overview_ = "[]";
  std::string trouble_;
  bool refilling_ = false;
  bool wants_refill_ = true;
  bool stopped_ = false;
  std::optional<BatchStore> store_;
  wire::Background thread_;
};

}  // namespace millrace::api
