#include "coordinator/reception.h"

#include "base/error.h"
#include "base/system.h"
#include "wire/client.h"

namespace millrace::coordinator {

Reception::Reception(wire::Loop& loop, const wire::Key& key, const wire::Address& address,
                     const Library& library, Handlers handlers)
    : loop_(loop),
      library_(library),
      handlers_(std::move(handlers)),
      listener_(loop, key, address, [this](auto channel) { adopt(std::move(channel)); }) {}

void Reception::adopt(std::unique_ptr<wire::Channel> channel) {
  const std::uint64_t visitor = next_visitor_++;
  channel->set_handlers({.on_message = [this, visitor](wire::Message& message) { handle(visitor, message); },
                         .on_failure = [this, visitor](const auto&) { visitors_.erase(visitor); }});
  visitors_[visitor] = std::move(channel);
}

void Reception::handle(std::uint64_t visitor, wire::Message& message) {
  wire::Channel& channel = *visitors_.at(visitor);
  const auto look_up = [&](const auto& question) {
    channel.set_patience(wire::kClientPatienceS);
    disk_.post([this, visitor, question] {
      loop_.post([this, visitor, frame = library_.answer(question)]() mutable {
        if (visitors_.contains(visitor)) visitors_.at(visitor)->send(std::move(frame));
      });
    });
  };
  switch (message.type) {
    case wire::Body::Join:
      return handlers_.on_join(std::move(visitors_.extract(visitor).mapped()), std::move(*message.AsJoin()));
    case wire::Body::Ping:
      channel.set_patience(wire::kClientPatienceS);
      return channel.send(wire::encode(wire::PingT{}));
    case wire::Body::Inspect:
      return channel.send(wire::encode(wire::InspectionT{.protocol = wire::kProtocol,
                                                         .version = std::string(version()),
                                                         .part_hashes = library_.part_hashes(),
                                                         .cluster = handlers_.describe()}));
    case wire::Body::Fetch:
      return look_up(*message.AsFetch());
    case wire::Body::Divide:
      return look_up(*message.AsDivide());
    default:
      throw Error("a connection cannot begin with {}", wire::EnumNameBody(message.type));
  }
}

}  // namespace millrace::coordinator
