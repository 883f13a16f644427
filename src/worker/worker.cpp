#include "worker/worker.h"

#include "base/error.h"
#include "base/log.h"
#include "base/system.h"
#include "wire/activations.h"

namespace millrace::worker {
namespace {

constexpr double kStatusIntervalS = 0.5;
constexpr double kIdleStatusIntervalS = 10;
constexpr double kLongestRetryS = 1;
constexpr double kLongestDrainS = 60;
// A refused worker tries this many times, which gives the coordinator time to notice that an earlier worker
// of the same name is dead.
constexpr int kMaxRefusals = 8;

// Moves a message's body into a change of the run queue.
template <typename Body>
std::function<void(RunQueue&)> delivery_of(Body& body) {
  return
      [held = std::make_shared<Body>(std::move(body))](RunQueue& queue) { queue.receive(std::move(*held)); };
}

}  // namespace

Worker::Worker(Platform& platform, std::function<void(const std::string&)> on_end)
    : platform_(platform),
      on_end_(std::move(on_end)),
      peers_(platform, [this](wire::LinkLostT lost) { session_.send(wire::encode(std::move(lost))); }),
      stages_(platform, [this](wire::Frame frame) { session_.send(std::move(frame)); }),
      conversations_(platform, [this](wire::Frame frame) { session_.send(std::move(frame)); }) {
  connect();
}

void Worker::connect() {
  const auto on_failure = [this](const wire::Failure& failure) {
    failure.wrong_token ? end(failure.message) : disconnect(failure.message);
  };
  joining_ = platform_.connect({}, {[this] { join(); }, std::bind_front(&Worker::receive, this), on_failure});
}

void Worker::join() {
  wire::JoinT join = platform_.introduce(*joining_);
  join.protocol = wire::kProtocol;
  join.version = version();
  join.instance = instance_;
  join.session = session_id_;
  join.store_disk = conversations_.disk_name();
  harvests_ = join.harvests;
  stages_.introduce(join);
  joining_->send(wire::encode(std::move(join)));
}

void Worker::receive(wire::Message& message) try {
  if (const wire::RefusedT* refusal = message.AsRefused()) return refused(*refusal);
  if (message.AsDismiss() != nullptr) return end({});
  if (joining_ && message.AsWelcome() != nullptr) return welcomed(*message.AsWelcome());
  if (joining_) throw Error("the coordinator sent {} before its welcome", wire::EnumNameBody(message.type));
  if (session_.accept(message)) handle(message);
} catch (const Error&) {
  session_id_ = 0;  // The two ends disagree, so they start afresh.
  throw;
}

void Worker::welcomed(const wire::WelcomeT& welcome) {
  failed_attempts_ = 0;
  refusals_ = 0;
  last_cause_.clear();
  if (std::exchange(session_id_, welcome.session) == welcome.session) {
    log::info("joined again as {}, with nothing lost", welcome.name);
  } else {
    log::info("joined as {}", welcome.name);
    *std::exchange(session_has_ended_, std::make_shared<Cancelled>()) = true;
    session_ = {};
    peers_.clear();
    stages_.renumber(welcome.first_stage);
    conversations_.begin_session();
  }
  session_.attach(std::move(joining_));
  send_status();
}

void Worker::refused(const wire::RefusedT& refusal) {
  const std::string cause = "the coordinator refused this worker: " + refusal.reason;
  refusal.may_retry && ++refusals_ < kMaxRefusals ? disconnect(cause) : end(cause);
}

void Worker::handle(wire::Message& message) {
  switch (message.type) {
    case wire::Body::Batch:
      return platform_.compute(delivery_of(*message.AsBatch()));
    case wire::Body::Embed:
      return platform_.compute(delivery_of(*message.AsEmbed()));
    case wire::Body::Draft:
      return platform_.compute(delivery_of(*message.AsDraft()));
    case wire::Body::Save:
    case wire::Body::Restore:
    case wire::Body::Copy:
    case wire::Body::Keep:
    case wire::Body::ClearStore:
      return conversations_.handle(message);
    case wire::Body::Release:
      for (const wire::Released& released : message.AsRelease()->sequences)
        conversations_.cancel(released.stage(), released.sequence());
      return platform_.compute(
          [release = std::move(*message.AsRelease())](RunQueue& queue) { queue.release(release); });
    case wire::Body::Occupancy:
      return platform_.compute(
          [occupancy = *message.AsOccupancy()](RunQueue& queue) { queue.set_occupancy(occupancy); });
    case wire::Body::Model:
      return stages_.add_model(std::move(*message.AsModel()));
    case wire::Body::DropModel:
      return stages_.drop_model(message.AsDropModel()->model);
    case wire::Body::Assign:
      return stages_.assign(std::move(*message.AsAssign()));
    case wire::Body::Load:
      return stages_.load(message.AsLoad()->stage);
    case wire::Body::Shrink:
      return stages_.shrink(*message.AsShrink());
    case wire::Body::Unload:
      peers_.forget_streams_to(message.AsUnload()->stage);
      return stages_.unload(message.AsUnload()->stage);
    case wire::Body::Peers:
      return set_peers(*message.AsPeers());
    case wire::Body::Probe:
      return probe(*message.AsProbe());
    case wire::Body::Drain:
      return drain();
    default:
      throw Error("the coordinator sent an unexpected {}", wire::EnumNameBody(message.type));
  }
}

void Worker::set_peers(const wire::PeersT& peers) {
  std::map<StageId, int> bits;
  for (const auto& peer : peers.peers) {
    if (wire::valid_activation_bits(peer->activation_bits)) bits[peer->stage] = peer->activation_bits;
  }
  platform_.compute([bits = std::move(bits)](RunQueue& queue) { queue.set_activation_bits(bits); });
  peers_.set_peers(peers);
}

void Worker::probe(const wire::ProbeT& probe) {
  executor_.offload(1 + probes_++ % kProbeLanes,
                    [this, probe, has_ended = session_has_ended_]() -> wire::Task {
                      wire::ProbedT probed;
                      try {
                        probed = platform_.probe(probe, *has_ended);
                      } catch (const Error& error) {
                        probed.error = error.what();
                      }
                      probed.peer = probe.peer;
                      return [this, probed, has_ended] {
                        if (!*has_ended) session_.send(wire::encode(probed));
                      };
                    });
}

void Worker::send(StageId to, wire::Frame frame) {
  to == schedule::kCoordinator ? session_.send(std::move(frame)) : peers_.send(to, std::move(frame));
}

void Worker::accept(std::unique_ptr<wire::Connection> connection, const wire::Message& first) {
  if (const wire::FetchKvT* fetch = first.AsFetchKv())
    return conversations_.accept(std::move(connection), *fetch);
  const wire::OpenStreamT& opening = *first.AsOpenStream();
  if (stages_.takes_batches(opening.stage)) peers_.accept(std::move(connection), opening);
}

void Worker::send_status() {
  const double now_s = executor_.now_s();
  wire::StatusT status;
  status.uptime_s = now_s - started_s_;
  status.interval_s = now_s - std::exchange(status_s_, now_s);
  status.stages = platform_.meter().take_report();
  platform_.describe_side_tasks(status);
  since_status_s_ = 0;
  session_.send(wire::encode(std::move(status)));
}

void Worker::tick() {
  if (!on_end_) return;
  if (draining_s_) *draining_s_ += wire::kTickS;
  if (draining_s_ > kLongestDrainS) return end({});
  conversations_.tick();
  peers_.tick(session_.is_attached());
  if (session_.is_attached()) {
    session_.acknowledge();
    since_status_s_ += wire::kTickS;
    const bool has_news = harvests_ || platform_.meter().has_news();
    if (since_status_s_ >= (has_news ? kStatusIntervalS : kIdleStatusIntervalS)) send_status();
  } else if (!joining_) {
    until_retry_s_ -= wire::kTickS;
    if (until_retry_s_ <= 0) connect();
  }
}

void Worker::drain() {
  if (draining_s_) return;
  draining_s_ = 0;
  if (!session_.is_attached()) return end({});
  log::info("this worker is draining; a second signal stops it at once");
  session_.send(wire::encode(wire::DrainT{}));
}

void Worker::disconnect(const std::string& cause) {
  if (draining_s_) return end({});
  if (cause != std::exchange(last_cause_, cause)) log::warning("{}; trying again until it answers", cause);
  joining_.reset();
  session_.detach();
  until_retry_s_ = std::min(kLongestRetryS, failed_attempts_ * wire::kTickS);
  if (failed_attempts_++ == 0) connect();
}

void Worker::end(const std::string& cause) {
  joining_.reset();
  session_.detach();
  // `on_end` is posted, because this may be running inside a connection's handler, where an Error from
  // `on_end` would be taken for a broken link.
  if (on_end_) executor_.post(std::bind_front(std::exchange(on_end_, {}), cause));
}

void Worker::cancel_all() {
  *session_has_ended_ = true;
  stages_.cancel_all();
}

}  // namespace millrace::worker
