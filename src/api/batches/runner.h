#pragma once

#include <optional>
#include <set>

#include "api/batches/store.h"
#include "api/transport.h"
#include "wire/loop.h"

namespace millrace::api {

// Keeps a window of each open batch's lines in the cluster, and stores their answers. A line is answered once
// its result is stored, so one that was running when the server died simply runs again. The store has a
// thread of its own; use the class on the io_context's.
class BatchRunner {
 public:
  using RunLine =
      std::function<void(const BatchStore::Open& batch, std::string body, const std::shared_ptr<Exchange>&)>;

  // What kept batches from going on at one moment. Any thread may read it.
  struct Obstacles {
    // Empty if nothing does.
    [[nodiscard]] std::string of(const std::string& batch, const std::string& model) const;

    std::map<std::string, std::string>
        by_model;                            // For each name that is served; empty if the model is ready.
    std::set<std::string> short_of_context;  // Batches.
    std::string storage;
  };

  // The file is not made until a client needs it. `gate` is whichever is current.
  BatchRunner(const Options& options, Transport& transport, const Models& models,
              const std::shared_ptr<const Gate>& gate, RunLine run_line);

  // Runs `work` on the store's thread, and what it returns on this one. What it throws answers the exchange.
  using Conclusion = std::function<void(Exchange&)>;
  void use_store(const std::shared_ptr<Exchange>& exchange, std::function<Conclusion(BatchStore&)> work);
  // Stores the answers so far, and starts further lines.
  void refill();
  // Starts lines that were waiting for their model. Call it about once a second.
  void tick();
  void model_removed(const std::string& model);
  // Gives up the lines that are running, and starts no other.
  void stop();

  [[nodiscard]] Obstacles obstacles() const;
  [[nodiscard]] const std::string& overview() const { return overview_; }  // As JSON.

 private:
  class LineExchange;
  struct Running {
    std::string body;
    std::shared_ptr<LineExchange> exchange;  // Null while it waits to be tried.
    int failures = 0;
    bool needs_usual_context = false;
  };
  struct Window {
    BatchStore::Open batch;
    std::int64_t last_line = 0;  // That was read from the store.
    std::map<std::int64_t, Running> lines;
  };
  using Windows = std::map<std::string, Window>;
  struct Refill;

  BatchStore& store();  // On its thread, as is the next.
  void exchange_with_store(Refill& refill);
  void take(Windows fresh);
  [[nodiscard]] const Model* ready_model(const std::string& name) const;
  void start_lines(Window& window);
  void ended(const std::string& batch, std::int64_t line, int status, std::string body, bool is_cut_short);

  fs::path path_;
  std::string server_;
  Transport& transport_;
  const Models& models_;
  const std::shared_ptr<const Gate>& gate_;
  RunLine run_line_;
  Windows windows_;
  std::vector<BatchStore::Answer> answers_;  // Not yet stored.
  std::vector<std::string> removed_models_;  // Whose batches are still open.
  std::string overview_ = "[]";
  std::string trouble_;
  bool refilling_ = false;
  bool wants_refill_ = false;
  bool stopped_ = false;
  std::optional<BatchStore> store_;
  wire::Background thread_;
};

}  // namespace millrace::api
