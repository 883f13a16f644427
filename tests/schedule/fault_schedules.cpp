// Drives the scheduler and the workers' real run queues through seeded schedules of faults: fault_schedules
// COUNT [FIRST_SEED].
//
// There is no clock. Each link is a queue, and at each step one of them delivers, or a worker runs, or a
// client or a fault acts, so every order that a network could give is possible. Some links are very slow.
#include <algorithm>
#include <deque>
#include <iostream>
#include <string>

#include "base/random.h"
#include "coordinator/passes.h"
#include "schedule/scheduler.h"
#include "toy_engine.h"
#include "worker/run_queue.h"

namespace millrace::schedule {
namespace {

using toy::guess_after;
using toy::kStopToken;
using toy::next_token;
using toy::require;

constexpr int kLayers = 6;
constexpr int kLongestRequest = 112;
constexpr int kLeastBlocks = kLongestRequest / kKvBlockTokens;
constexpr int kMaxSteps = 3'000'000;

using Message = std::variant<wire::Frame, Drafted, Resume>;
using Tally = std::map<std::string, std::uint64_t>;

class Schedule {
 public:
  Schedule(std::uint64_t seed, Tally& tally) : random_(seed), tally_(tally) {}

  void run() {
    const int requests = between(5, 40);
    const int client_odds = between(2, 60);
    const int fault_odds = between(40, 600);
    int faults = between(1, 8);
    add_chain();
    if (one_in(2)) add_chain();
    publish();
    for (int step = 0; std::ssize(clients_) < requests || open_ > 0 || !links_.empty() || any_work();
         ++step) {
      require(step < kMaxSteps, "every request ends");
      const bool quiet = links_.empty() && !any_work();
      if (std::ssize(clients_) < requests && (quiet || one_in(client_odds))) {
        submit();
      } else if (!clients_.empty() && one_in(25 * client_odds)) {
        apply(Cancel{random_.below(clients_.size())});
      } else if (faults > 0 && one_in(fault_odds)) {
        --faults;
        break_something();
      } else if (needs_repair_ && (quiet || one_in(30))) {
        repair();
      } else if (!quiet) {
        one_in(3) ? run_a_worker() : deliver();
      } else {
        perform(scheduler_.dispatch());
        require(open_ == 0 || !links_.empty(), "the scheduler never idles while a request can run");
      }
      if (!one_in(3)) perform(scheduler_.dispatch());
      if (one_in(8)) scheduler_.audit();
    }
    check_for_leaks();
  }

 private:
  struct Client {
    std::vector<Token> expected;  // The prompt, then the undisturbed reply.
    std::size_t received = 0;
    bool lockstep = false;
    bool ended = false;
  };
  struct Worker {
    std::unique_ptr<worker::RunQueue> queue;
    bool has_work = false;  // Something has arrived, or it ran the last time that it had the chance.
  };
  struct Way {
    StageId from = 0;
    StageId to = 0;
    bool control = false;
    auto operator<=>(const Way&) const = default;
  };

  int between(int low, int high) { return low + static_cast<int>(random_.below(high - low + 1)); }
  bool one_in(int odds) { return random_.below(odds) == 0; }
  template <typename Map>
  auto pick(Map& map) {
    return std::next(map.begin(), between(0, static_cast<int>(map.size()) - 1));
  }
  [[nodiscard]] bool any_work() const {
    return std::ranges::any_of(workers_, [](const auto& entry) { return entry.second.has_work; });
  }

  // Stages that cover the model, at times overlapping.
  void add_chain() {
    for (int end = 0; end < kLayers;) {
      Stage stage{.id = next_stage_++};
      stage.layers = {end > 0 && one_in(4) ? end - 1 : end, std::min(kLayers, end + between(1, kLayers))};
      stage.kv_blocks = one_in(6) ? 200 : between(kLeastBlocks, 4 * kLeastBlocks);
      stage.seconds = [fixed_s = 1e-3 * between(1, 20), token_s = 1e-4 * between(1, 9)](const Load& load) {
        return fixed_s + token_s * load.tokens();
      };
      stage.limits = {between(4, 64), between(2, 32)};
      if (one_in(3)) stage.sequences = between(2, 5);
      end = stage.layers.end;
      listed_[stage.id] = stage;
      start_worker(stage);
    }
  }

  void start_worker(const Stage& stage) {
    wire::AssignT assign;
    assign.begin = stage.layers.begin;
    assign.end = stage.layers.end;
    assign.context = kLongestRequest;
    assign.kv_blocks = stage.kv_blocks;
    assign.sequences = stage.sequences;
    const auto send = [this, from = stage.id](StageId to, wire::Frame frame) {
      post({from, to}, std::move(frame));
    };
    auto& queue = workers_[stage.id].queue;
    queue = std::make_unique<worker::RunQueue>([] { return 0.0; },
                                               worker::RunQueue::Handlers{send, [](double) {}});
    queue->add(stage.id, toy::load({kLayers, needs_snapshots_}, assign, stage.limits.tokens));
  }

  void publish() {
    Topology topology{.layers = kLayers, .needs_snapshots = needs_snapshots_};
    const double latency_s = one_in(2) ? 0.02 : 1e-4;
    const auto connect = [&](StageId from, StageId to) {
      if (draining_.contains(from) || draining_.contains(to)) return;
      topology.edges.push_back({from, to, one_in(8) ? 0.0 : between(1, 9), latency_s, 1e-5});
    };
    for (const auto& [id, stage] : listed_) {
      topology.stages.push_back(stage);
      if (stage.layers.begin == 0) connect(kCoordinator, id);
      if (stage.layers.end == kLayers) connect(id, kCoordinator);
      for (const auto& [other_id, other] : listed_) {
        if (other.layers.contains(stage.layers.end)) connect(id, other_id);
        if (stage.layers.end == kLayers && other.layers.begin == 0) {
          topology.returns.push_back({id, other_id, 0, latency_s});
        }
      }
    }
    apply(SetTopology{std::move(topology)});
  }

  void submit() {
    std::vector<Token> prompt;
    if (!clients_.empty() && !one_in(3)) {  // The next turn of a chat, or the same beginning.
      prompt = clients_[random_.below(clients_.size())].expected;
      prompt.resize(std::min<std::size_t>(prompt.size(), between(kKvBlockTokens, 80)));
    }
    for (int more = between(prompt.empty() ? 1 : 0, 24); more > 0; --more)
      prompt.push_back(between(1, toy::kVocabulary - 2));
    const int max_tokens = between(1, kLongestRequest - static_cast<int>(prompt.size()));
    Client& client = clients_.emplace_back(Client{prompt, prompt.size(), one_in(5)});
    do {
      client.expected.push_back(next_token(client.expected));
    } while (client.expected.back() != kStopToken && client.expected.size() < prompt.size() + max_tokens);
    ++open_;
    ++tally_["requests"];
    Submit event{clients_.size() - 1, std::move(prompt), 0, max_tokens, {kStopToken}, client.lockstep};
    if (is_shared_) event.claim = {one_in(5) ? 1U : 0U, one_in(4) ? between(-1, 1) : 0, one_in(3)};
    if (!client.lockstep && one_in(4)) {
      // The model is greedy, so the token that is drawn again is the same one.
      event.screen = [passes = between(0, 12)](Token) mutable { return passes-- > 0; };
    }
    apply(std::move(event));
  }

  void break_something() {
    if (workers_.empty()) return;
    const StageId victim = pick(workers_)->first;
    needs_repair_ = true;
    switch (between(0, 5)) {
      case 0:  // Nobody knows until repair().
        ++tally_["workers killed"];
        workers_.erase(victim);
        return;
      case 1:  // It is written off, but goes on running and reporting.
        ++tally_["workers written off"];
        listed_.erase(victim);
        break;
      case 2:
        if (const auto link = links_.empty() ? links_.end() : pick(links_);
            link != links_.end() && !link->first.control) {
          ++tally_["links broken"];
          has_broken_a_link_ = true;
          broken_.insert(link->first);
          links_.erase(link);
        }
        return;
      case 3:
        ++tally_["drains"];
        draining_.insert(victim);
        break;
      case 4:
        ++tally_["joins"];
        add_chain();
        break;
      default:
        apply(StageSpeed{victim, between(1, 30) / 10.0});
    }
    publish();
  }

  // What the coordinator does once it has noticed.
  void repair() {
    needs_repair_ = false;
    for (const Way& way : std::exchange(broken_, {}))
      apply(StageReset{way.to == kCoordinator ? way.from : way.to});
    std::erase_if(listed_, [&](const auto& entry) {
      const bool drained = draining_.contains(entry.first) && scheduler_.use(entry.first).sequences == 0;
      return drained || !workers_.contains(entry.first);
    });
    publish();
    if (scheduler_.longest_context() > 0) return;
    add_chain();
    publish();
  }

  void post(const Way& way, Message message) {
    if (!broken_.contains(way)) links_[way].push_back(std::move(message));
  }

  void deliver() {
    if (links_.empty()) return;
    const auto link = pick(links_);
    const Way way = link->first;
    const bool slow = mix(salt_ + way.from * 131U + way.to * 2U + (way.control ? 1 : 0)) % 4 == 0;
    if (slow && !one_in(12)) return;
    Message message = std::move(link->second.front());
    link->second.pop_front();
    if (link->second.empty()) links_.erase(link);

    if (auto* resume = std::get_if<Resume>(&message)) return apply(*resume);
    if (auto* drafted = std::get_if<Drafted>(&message)) return apply(std::move(*drafted));
    wire::Message body =
        wire::decode_message(std::span(std::get<wire::Frame>(message)).subspan(wire::kFrameHeaderBytes));
    if (const wire::ResultsT* results = body.AsResults()) {
      for (const auto& result : results->results) apply(coordinator::pass_done_in(*result));
    } else if (const wire::StageFailedT* failed = body.AsStageFailed()) {
      // A broken link may have swallowed the pass that took a sequence over, and left another's KV in its
      // place.
      require(has_broken_a_link_, "no stage refuses a batch: " + failed->error);
      apply(StageReset{failed->stage});
    } else if (workers_.contains(way.to)) {
      Worker& worker = workers_.at(way.to);
      worker.has_work = true;
      if (const wire::ReleaseT* release = body.AsRelease()) worker.queue->release(*release);
      if (wire::BatchT* batch = body.AsBatch()) worker.queue->receive(std::move(*batch));
    }
  }

  void run_a_worker() {
    if (workers_.empty()) return;
    auto& [id, worker] = *pick(workers_);
    if (!worker.has_work) return;
    worker.has_work = worker.queue->run_turns();
    const bool is_short_of_room = worker.queue->wake_s().has_value();
    tally_["runs held for a release"] += is_short_of_room ? 1 : 0;
    require(!is_short_of_room || links_.contains({kCoordinator, id, true}) || has_broken_a_link_,
            "a stage is short of room only until a release lands");
  }

  void apply(Event event) { perform(scheduler_.step(std::move(event))); }

  void perform(const std::vector<Action>& actions) {
    for (const Action& action : actions) std::visit([&](const auto& one) { perform(one); }, action);
  }

  void perform(const Dispatch& dispatch) {
    for (const Pass& pass : dispatch.passes) {
      const Client& client = clients_.at(pass.request);
      require(!client.ended, "an ended request sends nothing");
      require(!client.lockstep || pass.drafts + pass.run_ahead == 0, "a lockstep request takes single steps");
      require(!client.lockstep || !pass.guessed, "a lockstep request is not guessed at");
      tally_["guessed passes"] += pass.guessed ? 1 : 0;
      require(!pass.samples || pass.guessed ||
                  std::cmp_equal(pass.position + pass.count - pass.drafts, client.received),
              "a pass samples the token that is due");
      require(pass.route->front().stage == dispatch.stage, "a pass starts at its route's first stage");
      tally_[needs_snapshots_ ? "forks from snapshots" : "forks"] += pass.parent != 0 ? 1 : 0;
    }
    post({kCoordinator, dispatch.stage}, wire::encode(coordinator::batch_for(dispatch)));
  }

  void perform(const Draft& draft) {
    const auto known = scheduler_.tokens(draft.request);
    std::vector<Token> tokens(known.begin(), known.end());
    tokens.insert(tokens.end(), draft.guessed.begin(), draft.guessed.end());
    ++tally_["draft orders"];
    const int count = one_in(50) ? 0 : draft.count;
    post({kCoordinator, kCoordinator, true},
         Drafted{draft.request, draft.order, guess_after(tokens, count), 1e-4});
  }

  void perform(const Emit& emit) {
    Client& client = clients_.at(emit.request);
    require(!client.ended && client.received < client.expected.size() &&
                client.expected[client.received] == emit.token,
            "a reply equals the undisturbed one");
    ++client.received;
  }

  void perform(const Redraw& redraw) {
    ++tally_["redraws"];
    clients_.at(redraw.request).lockstep = true;
    post({kCoordinator, kCoordinator, true}, Resume{redraw.request});
  }

  void perform(const Finish& finish) {
    Client& client = clients_.at(finish.request);
    require(!std::exchange(client.ended, true), "a request ends once");
    --open_;
    if (finish.ending == Ending::kCancelled) {
      ++tally_["cancels"];
      return;
    }
    require(client.received == client.expected.size(), "a reply is whole");
    require((finish.ending == Ending::kStopToken) == (client.expected.back() == kStopToken),
            "the ending is true");
  }

  void perform(const Release& release) {
    require(released_.insert(release.sequence).second, "a sequence is released once");
    for (const Hop& hop : *release.route) {
      const wire::ReleaseT message{.sequences = {{hop.stage, release.sequence, release.abandoned}}};
      post({kCoordinator, hop.stage, true}, wire::encode(message));
    }
  }

  // These stages have no store. The pool's schedules cover it.
  static void perform(const Save& /*save*/) { require(false, "nothing is saved without a store"); }
  static void perform(const Restore& /*restore*/) { require(false, "nothing is restored without a store"); }
  static void perform(const Keep& /*keep*/) { require(false, "nothing is kept without a store"); }

  // With every stage draining the cache is given up, and then nothing may be left.
  void check_for_leaks() {
    repair();
    for (const auto& [id, stage] : listed_) draining_.insert(id);
    publish();
    while (!links_.empty()) deliver();
    scheduler_.audit();
    for (const auto& [id, worker] : workers_) {
      for (const auto& status : worker.queue->meter().take_report())
        require(status->kv_blocks_used == 0, "no worker's KV leaks");
      require(scheduler_.use(id) == StageUse(), "the scheduler's count of KV does not leak");
    }
    const Counters counters = scheduler_.counters();
    tally_["preemptions"] += counters.preemptions;
    tally_["reroutes"] += counters.reroutes;
    tally_["drafts accepted"] += counters.accepted_drafts;
    tally_["drafts rejected"] += counters.drafted_tokens - counters.accepted_drafts;
    tally_["steps run ahead"] += counters.run_ahead_steps;
  }

  Random random_;
  std::uint64_t salt_ = random_.next();
  bool needs_snapshots_ = one_in(2);
  bool is_shared_ = one_in(2);  // By two users, with priorities and batch work.
  Tally& tally_;
  Scheduler scheduler_{{.drafter = static_cast<Drafter>(between(0, 2))}};
  std::map<StageId, Worker> workers_;  // Those that are alive.
  std::map<StageId, Stage> listed_;    // Those that the coordinator believes to be alive.
  std::set<StageId> draining_;
  std::map<Way, std::deque<Message>> links_;
  std::set<Way> broken_;
  std::set<SequenceId> released_;
  std::vector<Client> clients_;
  StageId next_stage_ = 0;
  int open_ = 0;
  bool needs_repair_ = false;
  bool has_broken_a_link_ = false;
};

}  // namespace
}  // namespace millrace::schedule

int main(int argc, char** argv) {
  using namespace millrace::schedule;
  const std::uint64_t count = argc > 1 ? std::stoull(argv[1]) : 10'000;
  const std::uint64_t first = argc > 2 ? std::stoull(argv[2]) : 0;
  Tally tally;
  for (std::uint64_t seed = first; seed < first + count; ++seed) {
    try {
      Schedule(seed, tally).run();
    } catch (const millrace::toy::BrokenRule& broken) {
      std::cerr << "Seed " << seed << " breaks the rule that " << broken.rule << ".\n";
      return 1;
    }
  }
  std::cout << count
            << " schedules: every request ended once, with the undisturbed reply, and no KV leaked.\n";
  for (const auto& [what, times] : tally) std::cout << "  " << what << ": " << times << '\n';
  const bool all_happened = std::ranges::all_of(tally, [](const auto& entry) { return entry.second > 0; });
  return all_happened || count < 100 ? 0 : 1;
}
