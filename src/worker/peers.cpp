#include "worker/peers.h"

#include <cmath>

namespace millrace::worker {
namespace {

// A stream is first reported lost after this long. By then the coordinator knows whether the peer's whole
// machine is absent, which would be no fault of the link.
constexpr double kFirstReportS = 1;
constexpr double kLaterReportsS = 3;
// With more peers than this, most are spare routes, and a stream is connected only once it has a batch to
// carry.
constexpr std::size_t kMostEagerStreams = 8;
constexpr double kRedialS = 0.5;
constexpr double kAddressPatienceS = 10;

}  // namespace

void Peers::dial(StageId stage, Outbound& stream) {
  if (stream.id == 0) stream.id = platform_.executor().random_id();
  const auto on_open = [stage, &stream] {
    stream.dialling->send(wire::encode(wire::OpenStreamT{.stream = stream.id, .stage = stage}));
    stream.session.attach(std::move(stream.dialling));
    stream.down_s = 0;
  };
  const auto on_failure = [&stream](const wire::Failure& failure) {
    stream.error = failure.message;
    stream.dialling.reset();
    stream.session.detach();
  };
  stream.error = "it does not answer";
  stream.dialling = platform_.connect(
      stream.address, {on_open, [&stream](wire::Message& ack) { stream.session.accept(ack); }, on_failure});
}

void Peers::set_peers(const wire::PeersT& peers) {
  std::erase_if(outbound_, [&](const auto& entry) {
    const bool was_listed = !entry.second.address.empty();
    return was_listed &&
           std::ranges::none_of(peers.peers, [&](const auto& peer) { return peer->stage == entry.first; });
  });
  for (const auto& peer : peers.peers) {
    Outbound& stream = outbound_[peer->stage];
    stream.address = peer->address;
    stream.is_wanted |= peers.peers.size() <= kMostEagerStreams;
    if (!stream.is_wanted || stream.session.is_attached()) continue;
    stream.down_s = 0;
    dial(peer->stage, stream);
  }
}

void Peers::send(StageId to, wire::Frame frame) {
  Outbound& stream = outbound_[to];
  stream.session.send(std::move(frame));
  if (!std::exchange(stream.is_wanted, true) && !stream.address.empty()) dial(to, stream);
}

void Peers::accept(std::unique_ptr<wire::Connection> connection, const wire::OpenStreamT& opening) {
  Inbound& stream = inbound_[opening.stream];
  stream.stage = opening.stage;
  const auto on_message = [this, &stream](wire::Message& message) {
    if (!stream.session.accept(message) || message.AsBatch() == nullptr) return;
    platform_.compute([batch = std::make_shared<wire::BatchT>(std::move(*message.AsBatch()))](
                          RunQueue& queue) { queue.receive(std::move(*batch)); });
  };
  // The sender is the one to report a broken link, since only it knows whether the link is still needed.
  connection->set_handlers(
      {.on_message = on_message, .on_failure = [&stream](const wire::Failure&) { stream.session.detach(); }});
  stream.session.attach(std::move(connection));
}

void Peers::forget_streams_to(StageId stage) {
  std::erase_if(inbound_, [&](const auto& entry) { return entry.second.stage == stage; });
}

void Peers::clear() {
  outbound_.clear();
  inbound_.clear();
}

void Peers::tick(bool reaches_coordinator) {
  for (auto& [id, stream] : inbound_) stream.session.acknowledge();
  if (!reaches_coordinator) return;
  for (auto& [stage, stream] : outbound_) {
    if (!stream.is_wanted || stream.session.is_attached()) continue;
    stream.down_s += wire::kTickS;
    const bool is_listed = !stream.address.empty();
    const bool is_due = is_listed ? std::fmod(stream.down_s, kLaterReportsS) == kFirstReportS
                                  : stream.down_s == kAddressPatienceS;
    if (is_due) on_lost_({.stage = stage, .error = stream.error});
    if (is_listed && !stream.dialling && std::fmod(stream.down_s, kRedialS) == wire::kTickS)
      dial(stage, stream);
  }
  std::erase_if(outbound_, [](const auto& entry) {
    return entry.second.address.empty() && entry.second.down_s >= kAddressPatienceS;
  });
}

}  // namespace millrace::worker
