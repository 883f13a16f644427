#include "wire/client.h"

#include <algorithm>

#include "base/system.h"

namespace millrace::wire {
namespace {

double time_ping(Client& client, std::size_t bytes) {
  Frame frame = encode(PingT{.padding = std::vector<std::uint8_t>(bytes)});
  const double start_s = monotonic_seconds();
  client.send(std::move(frame));
  client.receive<PingT>();
  return monotonic_seconds() - start_s;
}

}  // namespace

Client::Client(const Key& key, const Address& address, const std::atomic<bool>* cancelled)
    : cancelled_(cancelled),
      channel_(loop_, key, address,
               {.on_open = [this] { open_ = true; },
                .on_message = [this](Message& message) { inbox_.push_back(std::move(message)); },
                .on_failure = [this](const Failure& failure) { failure_ = failure; }}) {
  while (!open_) wait();
}

void Client::wait() {
  if (failure_) throw LinkError(*failure_);
  if (cancelled_ != nullptr && *cancelled_) throw LinkError({"cancelled"});
  loop_.run_one();
}

Message Client::receive_message(Body expected) {
  while (inbox_.empty()) wait();
  Message message = std::move(inbox_.front());
  inbox_.pop_front();
  if (const RefusedT* refused = message.AsRefused()) throw Error("{}", refused->reason);
  if (message.type != expected)
    throw Error("expected {} but got {}", EnumNameBody(expected), EnumNameBody(message.type));
  return message;
}

LinkSpeed measure_link(Client& client, bool is_brief) {
  // A round trip of a few milliseconds may be due to the link, or to a busy processor at either end. The
  // fastest of many pings tells which.
  constexpr double kSurelyNearS = 0.3e-3;
  constexpr int kNearPings = 16;
  constexpr double kPingingS = 0.15;
  const double end_s = monotonic_seconds() + kPingingS;
  double round_trip_s = time_ping(client, 0);
  for (int pings = 1;
       pings < 4 || ((pings < kNearPings || round_trip_s > kSurelyNearS) && monotonic_seconds() < end_s);
       ++pings)
    round_trip_s = std::min(round_trip_s, time_ping(client, 0));
  // Slow start and a busy CPU only ever make a burst look slower, so the best one is kept.
  double bytes_per_s = 0;
  const int most_bursts = is_brief ? 3 : 8;
  const double enough_s = monotonic_seconds() + kPingingS;
  for (int burst = 0; burst < 3 || (burst < most_bursts && monotonic_seconds() < enough_s); ++burst) {
    const std::size_t bytes = std::size_t{64 << 10} << 2 * std::min(burst, 2);
    const double elapsed_s = time_ping(client, bytes);
    const double sending_s = std::max(elapsed_s - round_trip_s, elapsed_s / 10);
    bytes_per_s = std::max(bytes_per_s, static_cast<double>(bytes) / sending_s);
    if (sending_s > std::max(0.1, 4 * round_trip_s)) break;
  }
  return {round_trip_s / 2, bytes_per_s};
}

}  // namespace millrace::wire
