#include "toy_machine.h"

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "cluster/profile.h"
#include "toy_models.h"

namespace millrace::toy {
namespace {

constexpr int kBatchTokens = 64;

const std::string& profile_json() {
  static const cluster::Curve kCurve({{1, 1e-3}, {32, 8e-3}});
  static const std::string kJson = dump_json(cluster::profile_to_json({.decode = kCurve, .prompt = kCurve}));
  return kJson;
}

}  // namespace

// A group's members call each other directly.
struct GroupState {
  struct Follower {
    std::shared_ptr<Process> process;
    worker::Group::FollowerHandlers handlers;
  };

  std::string cause;  // Why it has broken; empty until then.
  std::map<int, Follower> followers;
};

class Machine::Member final : public worker::Group {
 public:
  Member(std::shared_ptr<GroupState> state, GroupShare share, std::shared_ptr<Process> process)
      : state_(std::move(state)), share_(std::move(share)), process_(std::move(process)) {}

  void fail(const std::string& cause) override {
    if (is_broken()) return;
    state_->cause = cause;
    for (const auto& [member, follower] : state_->followers)
      follower.process->post(std::bind_front(follower.handlers.on_broken, cause));
  }
  [[nodiscard]] bool is_broken() const override { return !state_->cause.empty(); }
  void check() const override {
    if (is_broken()) throw Error("its group has broken: {}", state_->cause);
  }
  void announce(wire::StepT step) override {
    check();
    require(std::ssize(state_->followers) + 1 == share_.members(),
            "a group runs only once all its members have loaded");
    try {
      for (const auto& [member, follower] : state_->followers) follower.handlers.on_step(step);
    } catch (const Error& error) {
      fail(error.what());
      throw;
    }
  }
  void follow(FollowerHandlers handlers) override {
    if (is_broken()) process_->post(std::bind_front(handlers.on_broken, state_->cause));
    state_->followers[share_.member] = {process_, std::move(handlers)};
  }
  void stop_following() override { state_->followers.erase(share_.member); }

  [[nodiscard]] const GroupShare& share() const override { return share_; }
  void all_reduce(std::span<const float> /*own*/, std::span<float> /*total*/) noexcept override {}
  void gather(std::span<const float> /*own*/, std::span<std::vector<float>> /*others*/) noexcept override {}
  double take_waited_s() override { return 0; }

  // A real leader would be blocked in its pipes.
  [[nodiscard]] bool waits_for_a_follower() const {
    const auto sleeps = [](const auto& entry) { return !entry.second.process->is_awake(); };
    return share_.member == 0 && !is_broken() && std::ranges::any_of(state_->followers, sleeps);
  }

 private:
  std::shared_ptr<GroupState> state_;
  GroupShare share_;
  std::shared_ptr<Process> process_;
};

class Machine::Loader final : public worker::ModelLoader {
 public:
  // The footprint is null for an embedding model.
  Loader(Machine& machine, const cluster::Footprint* footprint) : machine_(machine), footprint_(footprint) {}

  [[nodiscard]] wire::MeasuredT costs() const override {
    return {.profile = profile_json(), .max_batch_tokens = kBatchTokens};
  }

  Fetched fetch(const wire::AssignT& assign, const worker::Cancelled& /*cancelled*/,
                std::function<void(wire::TransferT)> /*on_progress*/) const override {
    machine_.maybe_fail_load();
    return {0, [&machine = machine_, footprint = footprint_, assign](std::shared_ptr<worker::Group> group) {
              worker::Loaded loaded = load_stage(machine, footprint, assign);
              loaded.group = std::move(group);
              return loaded;
            }};
  }

 private:
  static worker::Loaded load_stage(Machine& machine, const cluster::Footprint* footprint,
                                   const wire::AssignT& assign) {
    machine.maybe_fail_load();
    const auto bytes_for = [footprint, layers = LayerRange{assign.begin, assign.end},
                            share = wire::share_in(assign.share)](int blocks, int sequences) {
      const cluster::MemberPart part = footprint->sharing.part_of(share);
      return static_cast<std::int64_t>(part.weights * static_cast<double>(footprint->weight_bytes(layers))) +
             static_cast<std::int64_t>(
                 part.kv * static_cast<double>(footprint->cache_bytes(layers, blocks, sequences)));
    };
    const std::shared_ptr<std::int64_t> own(
        new std::int64_t(footprint != nullptr && !machine.only_drafts()
                             ? bytes_for(assign.kv_blocks, assign.sequences)
                             : static_cast<std::int64_t>(assign.device_bytes)),
        [held = machine.held_bytes_](const std::int64_t* bytes) {
          *held -= *bytes;
          delete bytes;
        });
    *machine.held_bytes_ += *own;
    machine.check_memory();
    if (footprint == nullptr)
      return {.embed = [own](std::span<const Token> tokens, int) {
        return std::vector{static_cast<float>(next_token(tokens))};
      }};
    const auto on_run = [&machine](int tokens) {
      machine.busy_until_s_ =
          std::max(machine.busy_until_s_, machine.process_->now_s()) + machine.token_s_ * (4 + tokens);
      if (machine.only_drafts()) ++machine.lab_.world.tally["steps of draft models"];
      if (machine.failing_batches == 0) return;
      --machine.failing_batches;
      ++machine.lab_.world.tally["failed batches"];
      throw Error("the device failed");
    };
    const auto on_shrink = [&machine, bytes = own.get(), bytes_for](int blocks, int sequences) {
      ++machine.lab_.world.tally["stages shrunk in place"];
      *machine.held_bytes_ -=
          std::exchange(*bytes, bytes_for(blocks, sequences)) - bytes_for(blocks, sequences);
    };
    const auto on_write = [&machine, footprint, in_group = assign.share != nullptr] {
      ++machine.lab_.world.tally[in_group                     ? "segments restored in groups"
                                 : footprint->needs_snapshots ? "segments restored with snapshots"
                                                              : "segments restored"];
    };
    if (!machine.only_drafts())
      return load({footprint->layers, footprint->needs_snapshots}, assign, kBatchTokens,
                  {on_run, on_shrink, own, on_write});
    const bool needs_snapshots = machine.lab_.world.one_in(2);
    worker::Loaded loaded =
        load({footprint->layers, needs_snapshots, true}, assign, kBatchTokens, {on_run, {}, own});
    loaded.drafting = {kVocabulary, assign.sequences, needs_snapshots};
    return loaded;
  }

  Machine& machine_;
  const cluster::Footprint* footprint_;
};

Machine::Machine(Lab& lab, std::string given_name, std::uint64_t memory, std::shared_ptr<Disk> given_disk)
    : name(std::move(given_name)),
      memory_bytes(memory),
      disk(std::move(given_disk)),
      lab_(lab),
      process_(Process::start(lab.world, name + ":1")),
      token_s_((only_drafts() ? 0.02 : 1) * (1e-3 + 4e-3 * lab.world.random.uniform())) {
  const auto send = [this](schedule::StageId to, wire::Frame frame) {
    process_->at(std::max(busy_until_s_, process_->now_s()),
                 [this, to, frame = std::move(frame)]() mutable { worker_->send(to, std::move(frame)); });
  };
  queue_.emplace([this] { return std::max(busy_until_s_, process_->now_s()); },
                 worker::RunQueue::Handlers{send, [](double) {}});
  worker_.emplace(static_cast<Platform&>(*this), [this](const std::string& cause) {
    require(cause.empty() && is_draining_, "a worker exits only when it has drained: " + cause);
    stop(false);
  });
  process_->listen([this](std::unique_ptr<wire::Connection> connection, wire::Message& first) {
    worker_->accept(std::move(connection), first);
  });
  process_->tick_with([this] { worker_->tick(); });
}

bool Machine::only_drafts() const { return name == kDrafterName; }

void Machine::stop(bool loses_power) {
  if (!process_->is_alive()) return;
  process_->end(loses_power);
  worker_->cancel_all();
  worker_.reset();
  changes_.clear();
  queue_.reset();
}

void Machine::drain() {
  is_draining_ = true;
  process_->post([this] { worker_->drain(); });
}

std::unique_ptr<wire::Connection> Machine::connect(const std::string& address,
                                                   wire::Connection::Handlers handlers) {
  return process_->connect(address.empty() ? kCoordinatorAddress : address, std::move(handlers));
}

wire::JoinT Machine::introduce(const wire::Connection& /*control*/) {
  wire::JoinT join;
  join.name = name;
  join.host = name;
  join.peer_address = process_->address();
  join.device = "cpu";
  join.memory_bytes = memory_bytes;
  join.memory_is_chosen = true;
  join.only_drafts = only_drafts();
  return join;
}

store::Settings Machine::open_store() {
  if (!disk) return {};
  const bool is_small = lab_.world.one_in(8);
  return {.disk = disk, .disk_name = name, .limit_bytes = is_small ? 1500 : 1'000'000};
}

std::shared_ptr<worker::Group> Machine::join_group(const wire::AssignT& assign) {
  std::shared_ptr<GroupState>& state = lab_.groups[assign.stage];
  if (!state) state = std::make_shared<GroupState>();
  ++lab_.world.tally["members of groups"];
  return groups_[assign.stage] = std::make_shared<Member>(state, wire::share_in(assign.share), process_);
}

void Machine::leave_group(schedule::StageId stage) {
  if (const auto member = groups_.extract(stage)) member.mapped()->fail("a member has left");
}

void Machine::maybe_fail_load() {
  if (failing_loads == 0 || lab_.world.one_in(2)) return;
  --failing_loads;
  ++lab_.world.tally["failed loads"];
  throw Error("the disk is full");
}

std::shared_ptr<const worker::ModelLoader> Machine::measure(const wire::ModelT& model) {
  maybe_fail_load();
  return std::make_shared<Loader>(*this,
                                  model.metadata.empty() ? nullptr : lab_.footprints.at(model.metadata[0]));
}

wire::ProbedT Machine::probe(const wire::ProbeT& probe, const worker::Cancelled& /*cancelled*/) {
  if (!process_->can_reach(probe.peer == 0 ? kCoordinatorAddress : probe.address)) throw Error("no answer");
  return {.latency_s = 1e-3, .bytes_per_s = 1e8};
}

// A stage that is about to shrink does not touch the memory that it gives up, so the check waits for that.
void Machine::check_memory() const {
  require(!changes_.empty() || std::cmp_less_equal(*held_bytes_, memory_bytes),
          "a worker holds no more than its memory");
}

void Machine::compute(std::function<void(worker::RunQueue&)> change) {
  changes_.push_back(std::move(change));
  compute_at(process_->now_s());
}

void Machine::compute_at(double time_s) {
  time_s = std::max(time_s, busy_until_s_);
  if (next_turn_s_ && *next_turn_s_ <= time_s) return;
  next_turn_s_ = time_s;
  process_->at(time_s, [this, time_s] {
    if (next_turn_s_ != time_s) return;
    next_turn_s_.reset();
    take_turns();
  });
}

void Machine::take_turns() {
  if (std::ranges::any_of(groups_, [](const auto& entry) { return entry.second->waits_for_a_follower(); }))
    return compute_at(process_->now_s() + wire::kTickS);
  for (const auto& change : std::exchange(changes_, {})) change(*queue_);
  check_memory();
  if (queue_->run_turns()) return compute_at(process_->now_s());
  if (const std::optional<double> wake_s = queue_->wake_s()) compute_at(*wake_s);
}

}  // namespace millrace::toy
