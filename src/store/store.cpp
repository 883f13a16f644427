#include "store/store.h"

#include "base/error.h"
#include "base/log.h"
#include "wire/segments.h"

namespace millrace::store {
namespace {

constexpr std::int64_t kMostDefaultBytes = 200'000'000'000;
constexpr std::size_t kMostFiles = 200'000;  // This bounds the memory of the worker and the coordinator.
// A disk that falls this far behind loses segments, so that the worker's memory stays bounded.
constexpr std::int64_t kMostBacklogBytes = 1'000'000'000;
constexpr double kTouchIntervalS = 600;
constexpr int kTicksPerMeasurement = 20;
constexpr int kTicksPerSweep = 4 * 3600;

}  // namespace

Store::Store(wire::Executor& executor, int first_lane, Settings settings,
             std::atomic<std::int64_t>& backlog_bytes, Report report)
    : executor_(executor),
      first_lane_(first_lane),
      settings_(std::move(settings)),
      backlog_bytes_(backlog_bytes),
      report_(std::move(report)) {
  if (!settings_.disk) return;
  std::vector<Disk::File> files = settings_.disk->list();
  std::ranges::stable_sort(files, std::greater{}, &Disk::File::idle_s);
  for (const Disk::File& file : files) {
    const std::optional<FileKey> key = FileKey::parse(file.name);
    const double used_s = executor_.now_s() - file.idle_s;
    if (key && file.idle_s < settings_.max_age_s) {
      add({*key, file.bytes, used_s, used_s});
    } else {
      settings_.disk->remove(file.name);
    }
  }
  room_bytes_ = used_bytes_ + settings_.disk->spare_bytes();
  limit_bytes_ = static_cast<std::int64_t>(
      settings_.limit_bytes.value_or(std::clamp<std::int64_t>(room_bytes_ / 4, 0, kMostDefaultBytes)));
  make_room(0);
}

const Store::Entry* Store::find(SegmentName name, int layer) const {
  for (auto next = index_.lower_bound({name}); next != index_.end() && next->first.name == name; ++next) {
    if (next->first.layers().contains(layer)) return &*next->second;
  }
  return nullptr;
}

Store::Entry* Store::find(const Entry& earlier) {
  const auto found = index_.find(earlier.key);
  return found != index_.end() && found->second->serial == earlier.serial ? &*found->second : nullptr;
}

void Store::add(Entry entry) {
  entry.serial = ++serials_;
  used_bytes_ += static_cast<std::int64_t>(entry.bytes);
  index_[entry.key] = entries_.insert(entries_.end(), entry);
}

void Store::drop(FileKey key) {
  const Entries::iterator entry = index_.extract(key).mapped();
  used_bytes_ -= static_cast<std::int64_t>(entry->bytes);
  entries_.erase(entry);
  on_write_lane([key](Disk& disk) { disk.remove(key.file_name()); });
  note(key, false);
}

bool Store::make_room(std::uint64_t bytes) {
  const std::int64_t most = std::min(limit_bytes_, room_bytes_) - static_cast<std::int64_t>(bytes);
  if (most < 0 && bytes > 0) return false;
  while (!entries_.empty() && (used_bytes_ > most || entries_.size() >= kMostFiles))
    drop(entries_.front().key);
  return true;
}

void Store::put(SegmentName name, SegmentBytes bytes, std::uint32_t stage) {
  FileKey key{name, bytes.first_layer, bytes.range().end};
  while (!key.layers().empty() && has(name, key.begin_layer)) ++key.begin_layer;
  while (!key.layers().empty() && has(name, key.end_layer - 1)) --key.end_layer;
  if (key.layers().empty() || !settings_.disk || backlog_bytes_ > kMostBacklogBytes) return;
  bytes.layers.resize(key.end_layer - bytes.first_layer);
  bytes.layers.erase(bytes.layers.begin(), bytes.layers.end() - key.layers().size());
  bytes.first_layer = key.begin_layer;
  const std::uint64_t size = file_bytes(bytes);
  if (!make_room(size)) return;

  add({key, size, executor_.now_s(), executor_.now_s(), false});
  note(key, true, stage);
  backlog_bytes_ += static_cast<std::int64_t>(size);
  tasks_.offload(first_lane_,
                 [this, settings = settings_, entry = entries_.back(),
                  held = std::make_shared<SegmentBytes>(std::move(bytes))]() -> wire::Task {
                   std::string error;
                   try {
                     write_segment(*settings.disk, settings.key, entry.key.name, std::move(*held));
                   } catch (const Error& failure) {
                     error = failure.what();
                   }
                   return [this, entry, error] {
                     backlog_bytes_ -= static_cast<std::int64_t>(entry.bytes);
                     if (!error.empty() && last_error_.empty())
                       log::warning("conversations are not being stored: {}", error);
                     last_error_ = error;
                     if (Entry* own = find(entry)) own->is_written = true;
                     if (!error.empty() && find(entry) != nullptr) drop(entry.key);
                   };
                 });
}

void Store::read(SegmentName name, LayerRange layers, std::uint64_t most_bytes, OnRead then) {
  const Entry* found = layers.empty() ? nullptr : find(name, layers.begin);
  if (found == nullptr) return tasks_.post(std::bind_front(std::move(then), SegmentBytes{}));
  layers.end = std::min(layers.end, found->key.end_layer);
  const int lane = first_lane_ + (found->is_written ? 1 + reads_++ % (kLanes - 1) : 0);
  tasks_.offload(lane,
                 [this, settings = settings_, entry = *found, layers, most_bytes,
                  then = std::move(then)]() -> wire::Task {
                   try {
                     const auto held = std::make_shared<SegmentBytes>(read_segment(
                         *settings.disk, settings.key, entry.key, entry.bytes, layers, most_bytes));
                     return [held, then] { then(std::move(*held)); };
                   } catch (const Error& error) {
                     return [this, entry, then, cause = std::string(error.what())] {
                       log::debug("a stored segment is dropped: {}", cause);
                       if (find(entry) != nullptr) drop(entry.key);
                       then({});
                     };
                   }
                 });
}

void Store::keep(std::span<const wire::SegmentId> names) {
  const double now_s = executor_.now_s();
  std::vector<std::string> stale;
  for (auto id = names.rbegin(); id != names.rend(); ++id) {
    const SegmentName name = wire::name_in(*id);
    for (auto next = index_.lower_bound({name}); next != index_.end() && next->first.name == name; ++next) {
      Entry& entry = *next->second;
      entries_.splice(entries_.end(), entries_, next->second);
      entry.used_s = now_s;
      if (now_s < entry.touched_s + kTouchIntervalS) continue;
      entry.touched_s = now_s;
      stale.push_back(entry.key.file_name());
    }
  }
  if (stale.empty()) return;
  on_write_lane([stale = std::move(stale)](Disk& disk) {
    for (const std::string& name : stale) disk.touch(name);
  });
}

void Store::clear() {
  while (!entries_.empty()) drop(entries_.front().key);
  if (settings_.disk) on_write_lane([](Disk& disk) { disk.sweep(0); });
}

void Store::on_write_lane(std::function<void(Disk&)> work) {
  tasks_.offload(first_lane_, [disk = settings_.disk, work = std::move(work)]() -> wire::Task {
    try {
      work(*disk);
    } catch (const Error& error) {
      log::debug("the store cannot be tidied: {}", error.what());
    }
    return [] {};
  });
}

// The disk is measured on the write lane, where it holds just the entries that exist now.
void Store::measure_room() {
  tasks_.offload(first_lane_, [this, disk = settings_.disk, used_bytes = used_bytes_]() -> wire::Task {
    return [this, room_bytes = used_bytes + disk->spare_bytes()] {
      room_bytes_ = room_bytes;
      make_room(0);
    };
  });
}

void Store::tick() {
  if (!settings_.disk) return;
  while (!entries_.empty() && executor_.now_s() > entries_.front().used_s + settings_.max_age_s)
    drop(entries_.front().key);
  if (ticks_ % kTicksPerMeasurement == 0) measure_room();
  if (ticks_ == 0) on_write_lane([idle_s = settings_.max_age_s](Disk& disk) { disk.sweep(idle_s); });
  ticks_ = (ticks_ + 1) % kTicksPerSweep;
}

void Store::note(const FileKey& key, bool is_held, std::uint32_t stage) {
  if (changes_.empty()) tasks_.post([this] { report_changes(); });
  changes_.emplace_back(wire::message_for(key.name), key.begin_layer, key.end_layer, stage, is_held);
}

void Store::report_on(const FileKey& file) { note(file, index_.contains(file)); }

void Store::report_changes() {
  if (changes_.empty()) return;
  report_({.changes = std::exchange(changes_, {}),
           .used_bytes = static_cast<std::uint64_t>(used_bytes_),
           .limit_bytes = static_cast<std::uint64_t>(limit_bytes_)});
}

void Store::report_all() {
  changes_.clear();
  for (const Entry& entry : entries_) note(entry.key, true);
  if (entries_.empty()) report_({.limit_bytes = static_cast<std::uint64_t>(limit_bytes_)});
  report_changes();
}

}  // namespace millrace::store
