#pragma once

#include <atomic>
#include <list>
#include <map>

#include "store/segment_file.h"
#include "wire/executor.h"
#include "wire/frame.h"

namespace millrace::store {

inline constexpr double kDefaultMaxAgeS = 7 * 86400;
// While more than this waits in main memory to be written, whatever can wait makes no more.
inline constexpr std::int64_t kUsualBacklogBytes = 256'000'000;

struct Settings {
  std::shared_ptr<Disk> disk;  // Null if the worker stores nothing.
  std::string disk_name;       // As in wire::Join::store_disk.
  wire::Key key{};
  std::optional<std::uint64_t> limit_bytes;  // By default, a quarter of the disk's spare room.
  double max_age_s = kDefaultMaxAgeS;
};

// A worker's segments on its disk. It evicts those that were used longest ago, and reports every change. A
// file that cannot be written or read is dropped, which costs only time. Use it on the loop's thread only.
class Store {
 public:
  // How many of the executor's lanes it uses: one to write, and the others to read.
  static constexpr int kLanes = 3;
  using Report = std::function<void(wire::StoredT)>;
  using OnRead = std::function<void(SegmentBytes)>;

  // `backlog_bytes` counts what waits in main memory to be written.
  Store(wire::Executor& executor, int first_lane, Settings settings, std::atomic<std::int64_t>& backlog_bytes,
        Report report);

  // The segment is reported as held at once, and reads of it wait until it is written. If it is held already,
  // or there is no room, nothing is written. `stage` is as in wire::StoreChange.
  void put(SegmentName name, SegmentBytes bytes, std::uint32_t stage);
  // Reports that these layers are not held as a file of their own, unless they are.
  void report_on(const FileKey& file);
  [[nodiscard]] bool has(SegmentName name, int layer) const { return find(name, layer) != nullptr; }
  // Reads the first few of the layers, as read_segment() does, or none if that fails. `then` is called later.
  void read(SegmentName name, LayerRange layers, std::uint64_t most_bytes, OnRead then);
  // Marks the segments as just used, the first of them most recently.
  void keep(std::span<const wire::SegmentId> names);
  void clear();

  void report_all();
  // Changes are reported together, soon after they happen. This reports them now.
  void report_changes();
  void tick();  // Call this every wire::kTickS.

  [[nodiscard]] const std::string& disk_name() const { return settings_.disk_name; }

 private:
  struct Entry {
    FileKey key;
    std::uint64_t bytes = 0;
    double used_s = 0;
    double touched_s = 0;  // The time on the file, which is what counts after a restart.
    bool is_written = true;
    std::uint64_t serial = 0;  // Tells the entry from an earlier one with the same key.
  };
  using Entries = std::list<Entry>;

  [[nodiscard]] const Entry* find(SegmentName name, int layer) const;
  [[nodiscard]] Entry* find(const Entry& earlier);
  void add(Entry entry);
  void drop(FileKey key);
  // Evicts until a file of `bytes` fits. Returns false if it never would.
  bool make_room(std::uint64_t bytes);
  void measure_room();
  void note(const FileKey& key, bool is_held, std::uint32_t stage = 0);
  void on_write_lane(std::function<void(Disk&)> work);

  wire::Executor& executor_;
  wire::TaskScope tasks_{executor_};
  const int first_lane_;
  const Settings settings_;
  std::atomic<std::int64_t>& backlog_bytes_;
  Report report_;

  Entries entries_;  // The least recently used first.
  std::map<FileKey, Entries::iterator> index_;
  std::uint64_t serials_ = 0;
  std::int64_t used_bytes_ = 0;
  std::int64_t limit_bytes_ = 0;
  std::int64_t room_bytes_ = 0;  // The most that the store could hold while leaving the disk room.
  std::vector<wire::StoreChange> changes_;
  int reads_ = 0;
  int ticks_ = 0;
  std::string last_error_;
};

}  // namespace millrace::store
