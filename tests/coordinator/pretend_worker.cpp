#include "pretend_worker.h"

#include <nlohmann/json.hpp>

namespace millrace::coordinator {
namespace {

constexpr double kLinkS = 0.1;
constexpr double kNoticeS = 2.4;  // Of a silent peer.

}  // namespace

// Each direction keeps its order.
struct PretendWorker::Connection {
  std::string model;
  std::optional<Pool::Seat> seat;  // While the pool has the line.
  bool is_open = true;             // At the worker's end.
  double up_s = 0;
  double down_s = 0;
};

class PretendWorker::PoolEnd final : public Line {
 public:
  PoolEnd(PretendWorker& worker, std::shared_ptr<Connection> connection)
      : worker_(worker), connection_(std::move(connection)) {}
  ~PoolEnd() override {
    connection_->seat.reset();
    deliver([&worker = worker_, connection = connection_] { worker.hang_up(connection, 0); });
  }

  void send(wire::Message message) override {
    deliver([&worker = worker_, connection = connection_,
             held = std::make_shared<wire::Message>(std::move(message))] {
      if (connection->is_open) worker.handle(connection, *held);
    });
  }
  void send_last(wire::Message message) override { send(std::move(message)); }

 private:
  void deliver(World::Task task) {
    World& world = worker_.world_;
    world.at(connection_->down_s = std::max(connection_->down_s, world.now_s() + world.draw(kLinkS)),
             std::move(task));
  }

  PretendWorker& worker_;
  std::shared_ptr<Connection> connection_;
};

PretendWorker::PretendWorker(World& world, std::string name, std::uint64_t memory_bytes)
    : world_(world),
      name_(std::move(name)),
      memory_bytes_(memory_bytes),
      instance_(world.random.next()),
      token_s_(1e-3 + 4e-3 * world.random.uniform()) {
  world.addresses[name_ + ":1"] = this;
  connect("");
}

void PretendWorker::connect(const std::string& model) {
  const auto connection = sessions_[model].connection = std::make_shared<Connection>(model);
  world_.at(connection->up_s = world_.now_s() + 0.15 + world_.draw(0.5), [this, connection] {
    if (!connection->is_open) return;
    if (!world_.pool) return hang_up(connection, 0);
    const auto seat =
        world_.pool->join(std::make_unique<PoolEnd>(*this, connection), {.protocol = wire::kProtocol,
                                                                         .instance = instance_,
                                                                         .name = name_,
                                                                         .host = name_,
                                                                         .peer_address = name_ + ":1",
                                                                         .device = "cpu",
                                                                         .memory_bytes = memory_bytes_,
                                                                         .memory_is_chosen = true,
                                                                         .model = connection->model});
    connection->seat = seat;
  });
}

// It connects again unless it has left that model.
void PretendWorker::hang_up(const std::shared_ptr<Connection>& connection, double notice_s) {
  if (!std::exchange(connection->is_open, false)) return;
  world_.at(std::max(connection->up_s, world_.now_s() + notice_s), [this, connection] {
    if (connection->seat) world_.pool->lose(*connection->seat, "it fell silent");
  });
  const bool is_wanted = sessions_.erase(connection->model) > 0;
  if (is_wanted && is_staying()) connect(connection->model);
  if (draining_ && sessions_.empty()) alive_ = false;
  load_if_room();
}

void PretendWorker::kill() {
  alive_ = false;
  const double notice_s = world_.one_in(2) ? kNoticeS : 0;
  for (const auto& [model, session] : std::exchange(sessions_, {})) hang_up(session.connection, notice_s);
}

void PretendWorker::drain() {
  draining_ = true;
  for (const auto& [model, session] : sessions_) send(session.connection, wire::message_of(wire::DrainT{}));
}

void PretendWorker::cut_one_connection() {
  if (sessions_.empty()) return;
  const auto session = std::next(sessions_.begin(), static_cast<int>(world_.random.below(sessions_.size())));
  hang_up(std::shared_ptr(session->second.connection), world_.draw(kNoticeS));
}

void PretendWorker::send(const std::shared_ptr<Connection>& connection, wire::Message message) {
  connection->up_s = std::max(connection->up_s, world_.now_s() + world_.draw(kLinkS));
  world_.at(connection->up_s, [this, connection, held = std::make_shared<wire::Message>(std::move(message))] {
    if (connection->seat) world_.pool->receive(*connection->seat, *held);
  });
}

void PretendWorker::follow(const std::vector<std::string>& models) {
  if (draining_) return;
  std::vector<std::shared_ptr<Connection>> gone;
  std::erase_if(sessions_, [&](const auto& entry) {
    if (std::ranges::count(models, entry.first) > 0) return false;
    gone.push_back(entry.second.connection);
    return true;
  });
  for (const auto& connection : gone) hang_up(connection, 0);
  for (const std::string& model : models) {
    if (!sessions_.contains(model)) connect(model);
  }
}

void PretendWorker::handle(const std::shared_ptr<Connection>& connection, wire::Message& message) {
  Session& session = sessions_.at(connection->model);
  const auto later = [&](double most_s, const auto& body) {
    world_.after(most_s, [this, connection, body] {
      if (connection->is_open) send(connection, wire::message_of(body));
    });
  };
  switch (message.type) {
    case wire::Body::Models:
      return follow(message.AsModels()->names);
    case wire::Body::Welcome: {
      auto node = sessions_.extract(connection->model);
      node.key() = connection->model = message.AsWelcome()->model;
      require(sessions_.insert(std::move(node)).inserted, "a worker joins each model once");
      if (message.AsWelcome()->embeds) return;
      const cluster::Curve curve({{1, token_s_}, {32, 8 * token_s_}});
      return later(3, wire::MeasuredT{
                          .profile = dump_json(cluster::profile_to_json({.decode = curve, .prompt = curve})),
                          .max_batch_tokens = 64});
    }
    case wire::Body::Probe: {
      const bool answers =
          message.AsProbe()->peer == 0 || world_.addresses.at(message.AsProbe()->address)->alive_;
      return later(answers ? 0.3 : kNoticeS, wire::ProbedT{.peer = message.AsProbe()->peer,
                                                           .latency_s = 1e-3,
                                                           .bytes_per_s = 1e8,
                                                           .error = answers ? "" : "no answer"});
    }
    case wire::Body::Assign:
      session.pending = *message.AsAssign();
      session.is_fetched = session.asked_for_room = false;
      return world_.after(4, [this, connection, stage = session.pending->stage] {
        if (!connection->is_open) return;
        Session& own = sessions_.at(connection->model);
        own.is_fetched |= own.pending && own.pending->stage == stage;
        load_if_room();
      });
    case wire::Body::Unload:
      if (session.pending && session.pending->stage == message.AsUnload()->stage) session.pending.reset();
      session.stages.erase(message.AsUnload()->stage);
      return load_if_room();
    case wire::Body::Peers:
      session.peers.clear();
      for (const auto& peer : message.AsPeers()->peers) session.peers[peer->stage] = peer->address;
      return forward(session);
    case wire::Body::Batch:
      return take_batch(*message.AsBatch());
    case wire::Body::Release:
      for (const wire::Released& released : message.AsRelease()->sequences) {
        if (!session.stages.contains(released.stage())) continue;
        session.stages[released.stage()].sequences.erase(released.sequence());
        if (released.abandoned()) session.stages[released.stage()].abandoned.insert(released.sequence());
      }
      return;
    case wire::Body::Embed: {
      require(!session.stages.empty(), "passages go to a worker that has the model");
      wire::EmbeddedT embedded{.job = message.AsEmbed()->job};
      for (const auto& passage : message.AsEmbed()->passages)
        embedded.values.push_back(static_cast<float>(next_token(passage->tokens)));
      return later(0.5, embedded);
    }
    case wire::Body::Dismiss:
      require(draining_, "only a draining worker is dismissed");
      return hang_up(connection, 0);
    default:
      require(false, std::string("no worker is sent a ") + wire::EnumNameBody(message.type));
  }
}

void PretendWorker::load_if_room() {
  std::uint64_t held = 0;
  for (const auto& [model, session] : sessions_) {
    for (const auto& [id, stage] : session.stages) held += stage.bytes;
  }
  for (auto& [model, session] : sessions_) {
    if (!session.pending || !session.is_fetched) continue;
    const StageId stage = session.pending->stage;
    const std::uint64_t bytes = session.pending->weight_bytes + session.pending->cache_bytes;
    require(bytes <= memory_bytes_, "a stage fits its worker");
    if (held + bytes <= memory_bytes_) {
      held += session.stages[stage].bytes = bytes;
      session.pending.reset();
      send(session.connection, wire::message_of(wire::PreparedT{.stage = stage}));
    } else if (!std::exchange(session.asked_for_room, true)) {
      ++world_.tally["waits for room"];
      send(session.connection,
           wire::message_of(wire::PreparedT{.stage = stage, .readiness = wire::Readiness::NeedsRoom}));
    }
  }
}

void PretendWorker::take_batch(const wire::BatchT& batch) {
  const auto found = std::ranges::find_if(
      sessions_, [&](const auto& entry) { return entry.second.stages.contains(batch.stage); });
  if (found == sessions_.end()) return;
  Session& session = found->second;
  Loaded& stage = session.stages.at(batch.stage);
  std::map<StageId, wire::BatchT> onward;
  wire::ResultsT results;
  std::span<const Token> rest = batch.tokens;
  for (const auto& pass : batch.passes) {
    const std::span<const Token> tokens = std::exchange(rest, rest.subspan(pass->count)).first(pass->count);
    if (const wire::OpeningT* opening = pass->opening.get();
        opening != nullptr && !stage.abandoned.contains(pass->sequence) &&
        (opening->parent == 0 || stage.sequences.contains(opening->parent))) {
      Sequence& opened = stage.sequences[pass->sequence];
      if (opening->parent != 0) opened.tokens = stage.sequences.at(opening->parent).tokens;
      opened.request = opening->request;
      const auto next = std::ranges::find(opening->route, batch.stage, &wire::Hop::stage) + 1;
      if (next != opening->route.end()) opened.next = next->stage();
    }
    const auto known = stage.sequences.find(pass->sequence);
    if (known == stage.sequences.end() || pass->position > std::ssize(known->second.tokens)) continue;
    Sequence& sequence = known->second;
    sequence.tokens.resize(pass->position);
    sequence.tokens.insert(sequence.tokens.end(), tokens.begin(), tokens.end());
    if (sequence.next) {
      wire::BatchT& next = onward[*sequence.next];
      next.stage = *sequence.next;
      next.passes.push_back(std::make_unique<wire::PassT>(*pass));
      next.tokens.insert(next.tokens.end(), tokens.begin(), tokens.end());
      continue;
    }
    results.results.push_back(std::make_unique<wire::ResultT>(
        wire::ResultT{.sequence = pass->sequence, .position = pass->position, .request = sequence.request}));
    if (pass->samples) results.results.back()->tokens = {next_token(sequence.tokens)};
  }
  if (!results.results.empty()) send(session.connection, wire::message_of(std::move(results)));
  for (auto& [to, next] : onward) session.unsent.emplace(to, std::move(next));
  forward(session);
}

void PretendWorker::forward(Session& session) {
  std::erase_if(session.unsent, [&](const auto& entry) {
    const auto& [to, batch] = entry;
    if (!session.peers.contains(to)) return false;
    double& arrival_s = session.arrivals_s[to];
    world_.at(arrival_s = std::max(arrival_s, world_.now_s() + world_.draw(kLinkS)),
              [peer = world_.addresses.at(session.peers.at(to)), batch] { peer->take_batch(batch); });
    return true;
  });
}

}  // namespace millrace::coordinator
