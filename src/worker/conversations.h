#pragma once

#include "store/copier.h"
#include "worker/platform.h"

namespace millrace::worker {

// A worker's side of the store of conversations. It stores what its stages save, restores sequences into
// them, and fetches the copies that the coordinator asks for. Use it on the loop's thread only.
class Conversations {
 public:
  using Reply = std::function<void(wire::Frame)>;

  Conversations(Platform& platform, Reply reply);

  [[nodiscard]] const std::string& disk_name() const { return store_.disk_name(); }
  // Gives up what an earlier coordinator asked for, and tells the new one what the store holds.
  void begin_session();
  // Takes Save, Restore, Copy, Keep or ClearStore.
  void handle(wire::Message& message);
  void accept(std::unique_ptr<wire::Connection> connection, const wire::FetchKvT& first) {
    exchange_.accept(std::move(connection), first);
  }
  // Stops restoring a sequence that has been released.
  void cancel(StageId stage, engine::SequenceId sequence) { restores_.erase({stage, sequence}); }
  void tick();  // Call this every wire::kTickS.

 private:
  using SequenceKey = std::pair<StageId, engine::SequenceId>;
  // A sequence whose segments are being gathered and copied into its stage.
  struct Restoring {
    std::vector<std::unique_ptr<wire::WantedT>> wanted;
    std::size_t begun = 0;
    std::size_t done = 0;
    int gathering = 0;
    std::size_t waiting_bytes = 0;  // What has been gathered, and waits for the compute thread.
  };

  void take(StageId stage, Saves saves);
  void restore(wire::RestoreT order);
  void go_on(SequenceKey key);
  void copy_in(SequenceKey key, const Segment& segment, SegmentBytes bytes);
  void end(SequenceKey key, int failed_at = -1);

  Platform& platform_;
  Reply reply_;
  std::atomic<std::int64_t> backlog_bytes_ = 0;
  store::Store store_;
  store::Exchange exchange_;
  store::Copier copier_{store_, exchange_, backlog_bytes_};
  std::map<SequenceKey, Restoring> restores_;
};

}  // namespace millrace::worker
