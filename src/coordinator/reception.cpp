#include "coordinator/reception.h"

#include "base/error.h"
#include "base/system.h"
#include "wire/client.h"

namespace millrace::coordinator {
namespace {

class ChannelLine final : public Line {
 public:
  explicit ChannelLine(std::unique_ptr<wire::Channel> channel) : channel_(std::move(channel)) {}

  void send(wire::Message message) override { channel_->send(wire::encode_message(std::move(message))); }
  void send_last(wire::Message message) override {
    channel_->send_last(wire::encode_message(std::move(message)));
  }

 private:
  std::unique_ptr<wire::Channel> channel_;
};

}  // namespace

Reception::Reception(wire::Loop& loop, const wire::Key& key, const wire::Address& address,
                     std::function<std::string()> describe)
    : loop_(loop),
      describe_(std::move(describe)),
      listener_(loop, key, address, [this](auto channel) { adopt(std::move(channel)); }),
      ticker_(loop) {
  tick();
}

wire::Address Reception::public_address() const {
  const wire::Address bound = listener_.address();
  return bound.is_wildcard() ? wire::Address{host_name(), bound.port} : bound;
}

wire::Address Reception::local_address() const {
  const wire::Address bound = listener_.address();
  return bound.is_wildcard() ? wire::Address{bound.host == "::" ? "::1" : "127.0.0.1", bound.port} : bound;
}

double Reception::now_s() const { return monotonic_seconds(); }

void Reception::offload(Work kind, std::function<Task()> work) {
  helpers_[static_cast<int>(kind)].post([this, work = std::move(work)] { loop_.post(work()); });
}

void Reception::tick() {
  std::erase_if(libraries_, [](const auto& library) { return library.expired(); });
  pool_.tick();
  ticker_.after(kTickS, [this] { tick(); });
}

void Reception::adopt(std::unique_ptr<wire::Channel> channel) {
  const std::uint64_t visitor = next_visitor_++;
  channel->set_handlers({.on_message = [this, visitor](wire::Message& message) { handle(visitor, message); },
                         .on_failure = [this, visitor](const auto&) { visitors_.erase(visitor); }});
  visitors_[visitor] = std::move(channel);
}

void Reception::seat(std::unique_ptr<wire::Channel> channel, wire::JoinT join) {
  wire::Channel& kept = *channel;
  const std::optional<Pool::Seat> seat =
      pool_.join(std::make_unique<ChannelLine>(std::move(channel)), std::move(join));
  if (!seat) return;
  kept.set_handlers(
      {.on_message = [this, at = *seat](wire::Message& message) { pool_.receive(at, message); },
       .on_failure = [this, at = *seat](const wire::Failure& failure) { pool_.lose(at, failure.message); }});
}

wire::InspectionT Reception::inspect() const {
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

void Reception::handle(std::uint64_t visitor, wire::Message& message) {
  wire::Channel& channel = *visitors_.at(visitor);
  const auto look_up = [&](const auto& question) {
    channel.set_patience(wire::kClientPatienceS);
    for (const auto& offered : libraries_) {
      const std::shared_ptr<const Library> library = offered.lock();
      if (!library || !library->has(question.sha256)) continue;
      return readers_[visitor % readers_.size()].post([this, visitor, library, question] {
        loop_.post([this, visitor, frame = library->answer(question)]() mutable {
          if (visitors_.contains(visitor)) visitors_.at(visitor)->send(std::move(frame));
        });
      });
    }
    channel.send(wire::encode(wire::RefusedT{.reason = "the coordinator's models have no such part"}));
  };
  switch (message.type) {
    case wire::Body::Join:
      return seat(std::move(visitors_.extract(visitor).mapped()), std::move(*message.AsJoin()));
    case wire::Body::Ping:
      channel.set_patience(wire::kClientPatienceS);
      return channel.send(wire::encode(wire::PingT{}));
    case wire::Body::Inspect:
      return channel.send(wire::encode(inspect()));
    case wire::Body::Fetch:
      return look_up(*message.AsFetch());
    case wire::Body::Divide:
      return look_up(*message.AsDivide());
    default:
      throw Error("a connection cannot begin with {}", wire::EnumNameBody(message.type));
  }
}

}  // namespace millrace::coordinator
