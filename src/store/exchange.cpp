#include "store/exchange.h"

#include "base/error.h"
#include "wire/segments.h"

namespace millrace::store {
namespace {

// An answer is about this small, so that activations on the same link wait little behind it.
constexpr std::uint64_t kAnswerBytes = 256 << 10;
constexpr double kRetryS = 2;

}  // namespace

void Exchange::gather(const wire::WantedT& wanted, OnGathered then) {
  const auto gathering =
      std::make_shared<Gathering>(Gathering{.name = wire::name_in(wire::value_of(wanted.segment).name()),
                                            .end_layer = wanted.end_layer,
                                            .then = std::move(then),
                                            .bytes = {wanted.begin_layer}});
  for (const auto& source : wanted.sources) gathering->sources.push_back(*source);
  tasks_.post([this, gathering] { go_on(gathering); });
}

void Exchange::go_on(const std::shared_ptr<Gathering>& gathering) {
  const LayerRange missing{gathering->bytes.range().end, gathering->end_layer};
  if (missing.empty()) return gathering->then(std::move(gathering->bytes), gathering->is_fetched);
  const auto take = [this, gathering](SegmentBytes more) {
    std::ranges::move(more.layers, std::back_inserter(gathering->bytes.layers));
    go_on(gathering);
  };
  // The store drops a file that it cannot read, so the next attempt looks elsewhere.
  if (store_.has(gathering->name, missing.begin))
    return store_.read(gathering->name, missing, UINT64_MAX, take);

  const auto source = std::ranges::find_if(gathering->sources, [&](const wire::SourceT& one) {
    return LayerRange{one.begin_layer, one.end_layer}.contains(missing.begin);
  });
  if (source == gathering->sources.end()) return gathering->then({}, false);
  gathering->is_fetched = true;
  const LayerRange asked{missing.begin, std::min(missing.end, source->end_layer)};
  ask(source->address, gathering->name, asked,
      [gathering, take, asked, index = source - gathering->sources.begin()](SegmentBytes more) {
        if (std::ssize(more.layers) > asked.size()) more = {};
        if (more.layers.empty()) gathering->sources.erase(gathering->sources.begin() + index);
        take(std::move(more));
      });
}

void Exchange::ask(const std::string& address, SegmentName name, LayerRange layers, Store::OnRead then) {
  Peer& peer = peers_[address];
  if (executor_.now_s() < peer.retry_s) return tasks_.post(std::bind_front(std::move(then), SegmentBytes{}));
  const auto on_message = [&peer](wire::Message& message) {
    wire::KvT* answer = message.AsKv();
    if (answer == nullptr || !peer.tickets.contains(answer->ticket))
      throw Error("it sent what was not asked for");
    peer.tickets.extract(answer->ticket).mapped()({.layers = std::move(answer->layers)});
  };
  const auto on_failure = [this, &peer](const wire::Failure&) {
    for (auto& [ticket, waiting] : std::exchange(peer.tickets, {}))
      tasks_.post(std::bind_front(std::move(waiting), SegmentBytes{}));
    peer.retry_s = executor_.now_s() + kRetryS;
    peer.connection.reset();
  };
  if (!peer.connection)
    peer.connection = connect_(address, {.on_message = on_message, .on_failure = on_failure});
  peer.tickets[++serials_] = std::move(then);
  wire::FetchKvT fetch;
  fetch.ticket = serials_;
  fetch.name = std::make_unique<wire::SegmentId>(wire::message_for(name));
  fetch.begin_layer = layers.begin;
  fetch.end_layer = layers.end;
  peer.connection->send(wire::encode(std::move(fetch)));
}

void Exchange::accept(std::unique_ptr<wire::Connection> connection, const wire::FetchKvT& first) {
  const std::uint64_t visitor = ++serials_;
  const auto on_message = [this, visitor](wire::Message& message) {
    if (message.AsFetchKv() == nullptr)
      throw Error("it sent {} among requests for KV", wire::EnumNameBody(message.type));
    answer(visitor, *message.AsFetchKv());
  };
  connection->set_handlers(
      {.on_message = on_message, .on_failure = [this, visitor](const auto&) { visitors_.erase(visitor); }});
  visitors_[visitor] = std::move(connection);
  answer(visitor, first);
}

void Exchange::answer(std::uint64_t visitor, const wire::FetchKvT& fetch) {
  store_.read(wire::name_in(wire::value_of(fetch.name)), {fetch.begin_layer, fetch.end_layer}, kAnswerBytes,
              [this, visitor, ticket = fetch.ticket](SegmentBytes bytes) {
                if (visitors_.contains(visitor))
                  visitors_.at(visitor)->send(
                      wire::encode(wire::KvT{.ticket = ticket, .layers = std::move(bytes.layers)}));
              });
}

}  // namespace millrace::store
