#include "worker/fetcher.h"

#include <thread>

#include "base/log.h"
#include "base/system.h"
#include "base/units.h"
#include "import/disk.h"

namespace millrace::worker {
namespace {

constexpr std::uint64_t kChunksInFlight = 8;
constexpr std::uint64_t kHubBlockBytes = 32 << 20;
constexpr int kMaxFruitlessAttempts = 10;
constexpr double kReportIntervalS = 0.5;

}  // namespace

std::uint64_t Fetcher::fetch(std::vector<Wanted> wanted) {
  std::erase_if(wanted, [](const Wanted& one) { return is_cached(one.part.sha256); });
  for (const Wanted& one : wanted)
    total_bytes_ += one.part.bytes - std::min(one.part.bytes, PartialPart::size_of(one.part.sha256));
  if (!wanted.empty()) import::require_room(model::parts_directory() / "", total_bytes_);
  started_s_ = monotonic_seconds();
  for (const Wanted& one : wanted) fetch_one(one);
  return fetched_bytes_;
}

void Fetcher::fetch_one(const Wanted& wanted) {
  PartialPart file(wanted.part.sha256, is_sealed_, context_.cancelled);
  // Another worker on this machine may have finished the part while this one waited for the lock.
  if (fs::exists(model::part_path(wanted.part.sha256))) return file.discard();
  // What an earlier attempt left may be damaged, so a wrong hash earns one more try from the start.
  for (int attempt = 0; attempt < 2; ++attempt) {
    receive(wanted, file);
    if (file.finish()) return;
    failed_.insert(wanted.part.holders.begin(), wanted.part.holders.end());
  }
  file.discard();
  throw Error("the weights sent do not have the hash {}; the coordinator's model file has changed",
              wanted.part.sha256);
}

void Fetcher::receive(const Wanted& wanted, PartialPart& file) {
  const wire::Address& coordinator = context_.options.coordinator;
  const auto succeeds = [&](const std::string& source, const auto& attempt) {
    try {
      attempt();
      return true;
    } catch (const DiskError&) {
      throw;
    } catch (const Error& error) {
      if (context_.cancelled) throw;
      log::info("no weights from {}: {}", source, error.what());
      return false;
    }
  };
  for (const std::string& holder : wanted.part.holders) {
    const auto ask = [&] {
      receive_from(wire::Address::parse(holder, "a peer's address").seen_with(coordinator), wanted.part,
                   file);
    };
    if (!failed_.contains(holder) && succeeds(holder, ask)) return;
    failed_.insert(holder);
  }
  if (open_hub_ && succeeds("the hub", [&] { receive_from_hub(wanted, file); })) return;
  open_hub_ = nullptr;
  for (int fruitless = 0;;) {
    const std::uint64_t before = fetched_bytes_;
    try {
      return receive_from(coordinator, wanted.part, file);
    } catch (const wire::LinkError& error) {
      fruitless = fetched_bytes_ > before ? 0 : fruitless + 1;
      if (context_.cancelled || fruitless == kMaxFruitlessAttempts) throw;
      log::warning("{}; resuming the transfer", error.what());
      clients_.erase(coordinator.text());
      std::this_thread::sleep_for(std::chrono::milliseconds(500));
    }
  }
}

void Fetcher::receive_from(const wire::Address& address, const wire::PartT& part, PartialPart& file) {
  const std::string source =
      address.text() == context_.options.coordinator.text() ? "the coordinator" : address.text();
  wire::Client& client =
      clients_.try_emplace(address.text(), context_.key, address, &context_.cancelled).first->second;
  client.channel().set_patience(wire::kClientPatienceS);
  for (std::uint64_t have = file.size(), asked = have; have < part.bytes; have = file.size()) {
    for (; asked < std::min(part.bytes, have + kChunksInFlight * wire::kChunkBytes);
         asked += wire::kChunkBytes)
      client.send(wire::encode(wire::FetchT{.sha256 = part.sha256, .offset = asked}));
    const auto chunk = client.receive<wire::ChunkT>();
    if (chunk.bytes.size() != std::min<std::uint64_t>(wire::kChunkBytes, part.bytes - have))
      throw Error("{} sent a piece of weights of the wrong size", source);
    append(file, {reinterpret_cast<const char*>(chunk.bytes.data()), chunk.bytes.size()}, source);
  }
}

void Fetcher::receive_from_hub(const Wanted& wanted, PartialPart& file) {
  if (!hub_) hub_ = open_hub_();
  if (hub_->part_sha256(wanted.place) != wanted.part.sha256)
    throw Error("it has other files than the coordinator saw");
  std::string block(std::min(kHubBlockBytes, wanted.part.bytes), '\0');
  while (file.size() < wanted.part.bytes) {
    if (context_.cancelled) throw Error("cancelled");
    append(file, {block.data(), hub_->read_part(wanted.place, file.size(), block)}, "the hub");
  }
}

void Fetcher::append(PartialPart& file, std::string_view bytes, const std::string& source) {
  file.append(bytes);
  total_bytes_ = std::max(total_bytes_, fetched_bytes_ += bytes.size());
  const double now_s = monotonic_seconds();
  if (now_s < reported_s_ + kReportIntervalS && fetched_bytes_ < total_bytes_) return;
  reported_s_ = now_s;
  const auto done = static_cast<double>(fetched_bytes_);
  const auto total = static_cast<double>(total_bytes_);
  const double rate = done / (now_s - started_s_);
  progress_.update(done / total, std::format("of {} from {}, {}/s, {} left", format_bytes(total), source,
                                             format_bytes(rate), format_seconds((total - done) / rate)));
  context_.report(
      {.done_bytes = fetched_bytes_, .total_bytes = total_bytes_, .bytes_per_s = rate, .source = source});
}

}  // namespace millrace::worker
