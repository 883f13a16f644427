#include "worker/membership.h"

#include <future>

#include "base/log.h"
#include "base/system.h"
#include "wire/activations.h"
#include "wire/client.h"

namespace millrace::worker {
namespace {

constexpr double kStatusIntervalS = 0.5;
constexpr double kDrainLimitS = 60;
constexpr auto kHandOverWait = std::chrono::microseconds(300);
constexpr int kMaxRefusals = 8;  // Long enough for the coordinator to notice that a namesake is dead.

}  // namespace

Membership::Membership(Premises& premises, Handlers handlers)
    : premises_(premises),
      handlers_(std::move(handlers)),
      retry_(loop_),
      ticker_(loop_),
      peers_(loop_, premises.key,
             [this](StageId stage, const std::string& error) {
               send(wire::encode(wire::LinkLostT{.stage = stage, .error = error}));
             }),
      account_([this](StageId to, wire::Frame frame) { hand_over(to, std::move(frame)); }),
      loader_(premises, account_, [this](wire::Frame frame) { send(std::move(frame)); }) {}

Membership::~Membership() { *disconnected_ = true; }

void Membership::start(std::string model) {
  hang_up();
  model_ = std::move(model);
  active_ = true;
  failed_attempts_ = refusals_ = 0;
  connect();
}

void Membership::leave() {
  model_.clear();
  stop();
}

void Membership::stop() {
  active_ = false;
  hang_up();
  loader_.forget();
}

void Membership::end(const std::string& cause) {
  if (!active_) return;
  stop();
  // A channel takes an Error in its handlers for a broken link.
  loop_.post([this, cause] { handlers_.on_end(cause); });
}

void Membership::hang_up() {
  *disconnected_ = true;
  joined_ = false;
  control_.reset();
  retry_.cancel();
  ticker_.cancel();
  peers_.close_links();
  loader_.disconnect();
  compute_.set_routed(account_, false);
}

void Membership::connect() {
  disconnected_ = std::make_shared<std::atomic<bool>>(false);
  control_ = std::make_unique<wire::Channel>(
      loop_, premises_.key, options_.coordinator,
      wire::Channel::Handlers{.on_open = [this] { join(); },
                              .on_message = [this](wire::Message& message) { handle(message); },
                              .on_failure =
                                  [this](const wire::Failure& failure) {
                                    failure.wrong_token ? end(failure.message) : disconnect(failure.message);
                                  }});
}

void Membership::join() {
  const std::string interface = control_->local_address().host;
  PeerPort& port = premises_.port;
  if (!options_.listen && (!port.address() || port.address()->host != interface)) port.listen({interface, 0});
  wire::Address address = options_.advertise.value_or(*port.address());
  if (address.is_wildcard() && !control_->local_address().is_loopback()) address.host = interface;
  if (address.port == 0) address.port = port.address()->port;
  wire::JoinT join{.protocol = wire::kProtocol,
                   .version = std::string(version()),
                   .instance = premises_.instance,
                   .name = options_.name,
                   .name_is_chosen = options_.name_is_chosen,
                   .host = host_name(),
                   .peer_address = address.text(),
                   .device = options_.device.name,
                   .kernels = options_.device.kernels,
                   .threads = options_.threads,
                   .max_layers = options_.max_layers,
                   .harvests = options_.harvest,
                   .timed = !options_.timed_profile.empty()};
  join.model = model_;
  loader_.introduce(join);
  send(wire::encode(std::move(join)));
}

void Membership::handle(wire::Message& message) {
  switch (message.type) {
    case wire::Body::Batch:
      return compute_.receive(std::move(*message.AsBatch()));
    case wire::Body::Release:
      return compute_.release(std::move(*message.AsRelease()));
    case wire::Body::Outlook:
      return compute_.set_routed(account_, message.AsOutlook()->routed);
    case wire::Body::Welcome:
      joined_ = true;
      failed_attempts_ = refusals_ = 0;
      last_cause_.clear();
      model_ = message.AsWelcome()->model;
      log::info("joined {} as {}, for {}", options_.coordinator.text(), message.AsWelcome()->name, model_);
      tick();
      return loader_.welcome(std::move(*message.AsWelcome()));
    case wire::Body::Models:
      return handlers_.on_models(message.AsModels()->names);
    case wire::Body::Embed:
      return embed(std::move(*message.AsEmbed()));
    case wire::Body::Probe:
      return probe(*message.AsProbe());
    case wire::Body::Assign:
      return loader_.assign(std::move(*message.AsAssign()));
    case wire::Body::Unload:
      return loader_.unload(message.AsUnload()->stage);
    case wire::Body::Peers: {
      std::map<StageId, int> bits;
      for (const auto& peer : message.AsPeers()->peers) {
        if (wire::valid_activation_bits(peer->activation_bits)) bits[peer->stage] = peer->activation_bits;
      }
      compute_.set_activation_bits(account_, std::move(bits));
      return peers_.set_peers(*message.AsPeers(), options_.coordinator);
    }
    case wire::Body::Refused:
      return refused(*message.AsRefused());
    case wire::Body::Dismiss:
      return end({});
    default:
      throw Error("the coordinator sent an unexpected {}", wire::EnumNameBody(message.type));
  }
}

void Membership::refused(const wire::RefusedT& refusal) {
  const std::string cause =
      std::format("{} refused this worker: {}", options_.coordinator.text(), refusal.reason);
  refusal.may_retry && ++refusals_ < kMaxRefusals ? disconnect(cause) : end(cause);
}

void Membership::disconnect(const std::string& cause) {
  if (draining_) return end({});
  if (cause != std::exchange(last_cause_, cause)) log::warning("{}; trying again until it answers", cause);
  hang_up();
  retry_.after(std::min(1.0, 0.15 * ++failed_attempts_), [this] { connect(); });
}

void Membership::probe(const wire::ProbeT& probe) {
  const wire::Address address =
      probe.peer == 0
          ? options_.coordinator
          : wire::Address::parse(probe.address, "a peer's address").seen_with(options_.coordinator);
  probers_[probes_++ % probers_.size()].post(
      [this, peer = probe.peer, address, disconnected = disconnected_] {
        wire::ProbedT probed{.peer = peer};
        try {
          wire::Client client(premises_.key, address, disconnected.get());
          const wire::LinkSpeed speed = wire::measure_link(client);
          probed.latency_s = speed.latency_s;
          probed.bytes_per_s = speed.bytes_per_s;
        } catch (const Error& error) {
          probed.error = error.what();
        }
        loop_.post([this, probed, disconnected] {
          if (!*disconnected) send(wire::encode(probed));
        });
      });
}

void Membership::tick() {
  if (compute_.is_stuck()) {
    // The thread cannot be joined, and heartbeats would hide the hang. Dying lets the cluster route round it.
    log::error("{} has stopped answering; exiting", options_.device.name);
    std::_Exit(1);
  }
  peers_.expire();
  send(wire::encode(compute_.take_status(account_)));
  ticker_.after(kStatusIntervalS, [this] { tick(); });
}

void Membership::drain() {
  if (std::exchange(draining_, true)) return;
  if (!joined_) return end({});
  send(wire::encode(wire::DrainT{}));
  retry_.after(kDrainLimitS, [this] { end({}); });
}

void Membership::embed(wire::EmbedT job) {
  if (!loader_.embedder()) throw Error("the coordinator sent passages to a worker that lacks the model");
  compute_.embed(account_, loader_.embedder(), std::move(job),
                 [this, disconnected = disconnected_](wire::EmbeddedT embedded) {
                   loop_.post([this, disconnected, frame = wire::encode(std::move(embedded))] {
                     if (!*disconnected) send(frame);
                   });
                 });
}

// Where the two threads share a core, the kernel may let the next batch or a side task run for milliseconds
// before the frame leaves, while the next stage idles. So a thread that computes steps aside until it has
// left.
void Membership::hand_over(StageId to, wire::Frame frame) {
  const auto sent = std::make_shared<std::promise<void>>();
  const std::future<void> left = sent->get_future();
  loop_.post([this, to, sent, frame = std::move(frame)]() mutable {
    if (joined_) to == schedule::kCoordinator ? send(std::move(frame)) : peers_.send(to, std::move(frame));
    sent->set_value();
  });
  if (!options_.device.gpu && options_.timed_profile.empty()) left.wait_for(kHandOverWait);
}

void Membership::send(wire::Frame frame) {
  if (control_) control_->send(std::move(frame));
}

}  // namespace millrace::worker
