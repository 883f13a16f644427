#pragma once

#include "store/store.h"
#include "wire/connection.h"

namespace millrace::store {

// Gathers segments from this worker's store and from other workers, and answers those workers in turn. Use it
// on the loop's thread only.
class Exchange {
 public:
  using Connect = std::function<std::unique_ptr<wire::Connection>(const std::string& address,
                                                                  wire::Connection::Handlers)>;
  // Gets all the layers that were wanted, or none. `is_fetched` says whether any came from another worker.
  using OnGathered = std::function<void(SegmentBytes, bool is_fetched)>;

  Exchange(wire::Executor& executor, Store& store, Connect connect)
      : executor_(executor), store_(store), connect_(std::move(connect)) {}

  // Tries every source for each layer until one has it. `then` is called later.
  void gather(const wire::WantedT& wanted, OnGathered then);
  // Takes a connection that another worker has begun with `first`.
  void accept(std::unique_ptr<wire::Connection> connection, const wire::FetchKvT& first);

 private:
  // One call of gather().
  struct Gathering {
    SegmentName name;
    int end_layer = 0;
    std::vector<wire::SourceT> sources;  // Those that have not failed.
    OnGathered then;
    SegmentBytes bytes;
    bool is_fetched = false;
  };
  // The connection over which this worker asks another.
  struct Peer {
    std::unique_ptr<wire::Connection> connection;
    std::map<std::uint64_t, Store::OnRead> tickets;
    double retry_s = 0;  // After a failure, the peer is not asked before this time.
  };

  void go_on(const std::shared_ptr<Gathering>& gathering);
  void ask(const std::string& address, SegmentName name, LayerRange layers, Store::OnRead then);
  void answer(std::uint64_t visitor, const wire::FetchKvT& fetch);

  wire::Executor& executor_;
  wire::TaskScope tasks_{executor_};
  Store& store_;
  Connect connect_;
  std::map<std::string, Peer> peers_;
  std::map<std::uint64_t, std::unique_ptr<wire::Connection>> visitors_;
  std::uint64_t serials_ = 0;
};

}  // namespace millrace::store
