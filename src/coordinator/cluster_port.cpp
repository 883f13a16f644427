#include "coordinator/cluster_port.h"

#include "base/error.h"
#include "base/system.h"
#include "wire/client.h"

namespace millrace::coordinator {
namespace {

// How many executor lanes read weights; they are numbered after the pool's lanes. A connection always uses
// the same lane, which keeps its answers in order.
constexpr int kReadingLanes = 4;

PoolOptions with_secret(PoolOptions options, const wire::Key& key) {
  options.secret.assign(key.begin(), key.end());
  return options;
}

}  // namespace

ClusterPort::ClusterPort(wire::Loop& loop, const wire::Key& key, const wire::Address& address,
                         const PoolOptions& options, std::function<std::string()> describe)
    : loop_(loop),
      describe_(std::move(describe)),
      pool_(executor_, with_secret(options, key)),
      listener_(loop, key, address, [this](auto channel) { adopt(std::move(channel)); }),
      ticker_(loop) {
  tick();
}

wire::Address ClusterPort::public_address() const {
  const wire::Address bound = listener_.address();
  return bound.is_wildcard() ? wire::Address{host_name(), bound.port} : bound;
}

wire::Address ClusterPort::local_address() const {
  const wire::Address bound = listener_.address();
  return bound.is_wildcard() ? wire::Address{bound.host == "::" ? "::1" : "127.0.0.1", bound.port} : bound;
}

void ClusterPort::tick() {
  std::erase_if(libraries_, [](const auto& library) { return library.expired(); });
  pool_.tick();
  ticker_.after(wire::kTickS, [this] { tick(); });
}

void ClusterPort::adopt(std::unique_ptr<wire::Channel> channel) {
  const std::uint64_t visitor = next_visitor_++;
  channel->set_handlers({.on_message = [this, visitor](wire::Message& message) { handle(visitor, message); },
                         .on_failure = [this, visitor](const auto&) { visitors_.erase(visitor); }});
  visitors_[visitor] = std::move(channel);
}

wire::InspectionT ClusterPort::inspect() const {
  wire::InspectionT inspection{
      .protocol = wire::kProtocol, .version = std::string(version()), .cluster = describe_()};
  for (const auto& offered : libraries_) {
    const std::shared_ptr<const Library> library = offered.lock();
    if (!library) continue;
    const Listing& listing = *library->listing();
    for (const auto& [part, named] : listing.parts) inspection.part_hashes.push_back(named.sha256);
    for (std::size_t i = 0; listing.hub && i < listing.hub->files.size(); ++i)
      inspection.part_hashes.push_back(listing.hub->files[i]->sha256);
  }
  return inspection;
}

void ClusterPort::handle(std::uint64_t visitor, wire::Message& message) {
  wire::Channel& channel = *visitors_.at(visitor);
  const auto look_up = [&](const auto& question) {
    channel.set_patience(wire::kClientPatienceS);
    for (const auto& offered : libraries_) {
      const std::shared_ptr<const Library> library = offered.lock();
      if (!library || !library->has(question.sha256)) continue;
      const int lane = kMaskLane + 1 + static_cast<int>(visitor % kReadingLanes);
      return executor_.offload(lane, [this, visitor, library, question]() -> wire::Task {
        return [this, visitor, frame = library->answer(question)]() mutable {
          if (visitors_.contains(visitor)) visitors_.at(visitor)->send(std::move(frame));
        };
      });
    }
    channel.send(wire::encode(wire::RefusedT{.reason = "the coordinator's models have no such part"}));
  };
  switch (message.type) {
    case wire::Body::Join:
      return pool_.join(std::move(visitors_.extract(visitor).mapped()), std::move(*message.AsJoin()));
    case wire::Body::Ping:
      channel.set_patience(wire::kClientPatienceS);
      return channel.send(wire::encode(wire::PingT{}));
    case wire::Body::Inspect:
      return channel.send(wire::encode(inspect()));
    case wire::Body::Fetch:
      return look_up(*message.AsFetch());
    case wire::Body::Shard:
      return look_up(*message.AsShard());
    default:
      throw Error("a connection cannot begin with {}", wire::EnumNameBody(message.type));
  }
}

}  // namespace millrace::coordinator
