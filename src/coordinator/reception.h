#pragma once

#include <map>

#include "coordinator/library.h"
#include "wire/channel.h"

namespace millrace::coordinator {

// The cluster port. It serves weights, pings and inspections itself, and hands on the workers that join.
class Reception {
 public:
  struct Handlers {
    std::function<void(std::unique_ptr<wire::Channel>, wire::JoinT)> on_join;
    std::function<std::string()> describe;
  };

  Reception(wire::Loop& loop, const wire::Key& key, const wire::Address& address, const Library& library,
            Handlers handlers);

  [[nodiscard]] wire::Address address() const { return listener_.address(); }

 private:
  void adopt(std::unique_ptr<wire::Channel> channel);
  void handle(std::uint64_t visitor, wire::Message& message);

  wire::Loop& loop_;
  const Library& library_;
  Handlers handlers_;
  std::map<std::uint64_t, std::unique_ptr<wire::Channel>> visitors_;
  std::uint64_t next_visitor_ = 0;
  wire::Listener listener_;
  wire::Background disk_;
};

}  // namespace millrace::coordinator
