// Plays the coordinator and the workers around the server's own Scheduler and StageQueue.
#include <algorithm>
#include <cmath>
#include <deque>
#include <map>
#include <numbers>
#include <unordered_map>

#include "base/error.h"
#include "plan/topology.h"
#include "schedule/stage_queue.h"
#include "sim/disks.h"
#include "sim/driver.h"

namespace millrace::sim {
namespace {

using cluster::Slice;
using cluster::StageCosts;
using schedule::Pass;

// The scheduler learns that a reply has ended only when a stop token comes back.
constexpr Token kWord = 0;
constexpr Token kStop = 1;
constexpr Token kWrongGuess = 2;

// Passes that travel together. Their totals are kept, so that the work of simulating a stage does not grow
// with the batch.
struct Message {
  std::vector<Pass> passes;
  schedule::RunSize bulk;
  Load load;
  std::vector<Slice> slices;
  int layer = 0;                          // The next layer that the passes need.
  std::optional<schedule::Event> answer;  // For the scheduler, in place of passes.
};

struct Worker {
  LayerRange layers;
  StageCosts costs;
  schedule::BatchLimits limits;
  double jitter = 0;
  schedule::StageQueue<Message*> queue{limits};
  std::vector<Message*> running;
  std::vector<int> next;  // The stages that this worker may send to.
};

struct Client {
  Lengths lengths;
  double since_s = 0;  // The time of the request's latest token, or of its arrival before the first token.
  int received = 0;
  // The prompt length of the present attempt, which may be recomputing part of the reply.
  int prompt_tokens = 0;
  bool started = false;
  int sampled = 0;  // The position of the last stage's latest token.
  // In a replay, the request's conversation, and when the request arrived and got its first token.
  std::optional<Agents::Request> turn;
  double arrived_s = since_s;
  double first_token_s = 0;
};

// What one run takes, as a multiple of its mean: log-normal, with a standard deviation of `jitter`.
double draw_slowness(double jitter, Random& random) {
  const double radius = std::sqrt(-2 * std::log1p(-random.uniform()));
  const double normal = radius * std::cos(2 * std::numbers::pi * random.uniform());
  const double variance = std::log1p(jitter * jitter);
  return std::exp(std::sqrt(variance) * normal - variance / 2);
}

schedule::Options scheduling_of(const Options& options) {
  schedule::Options scheduling = options.scheduler;
  scheduling.drafts_repeats = false;
  if (options.drafts) scheduling.drafter = schedule::Drafter::kModel;
  return scheduling;
}

// Returns how many of the pass's leading draft tokens are right.
int accepted_drafts(const Pass& pass) {
  const auto drafts = std::span(pass.tokens).last(pass.drafts);
  return static_cast<int>(std::ranges::find(drafts, kWrongGuess) - drafts.begin());
}

class MillracePolicy final : public Driver<Message> {
 public:
  MillracePolicy(const plan::Problem& problem, const plan::Plan& plan, const Options& options)
      : Driver(problem, plan, options),
        plan_(plan),
        random_(mix(options.seed)),
        agents_(options.replay, options.seed),
        scheduler_(scheduling_of(options), {&disks_.catalog()}),
        workers_(plan.nodes.size()),
        wires_(plan.nodes.size() + 1) {
    schedule::Topology topology = make_topology(problem, plan);
    for (schedule::Stage& stage : topology.stages) {
      const auto machine = static_cast<int>(stage.id);
      const StageCosts costs = stage_costs(problem, machine, stage.layers, options.billed_slice_tokens);
      stage.seconds = std::bind_front(&StageCosts::seconds, costs);
      if (replays()) disks_.add(stage);
      workers_[machine].emplace(
          Worker{stage.layers, costs, stage.limits, problem.cluster.machine(machine).profile->jitter});
    }
    std::erase_if(topology.edges, [](const schedule::Edge& edge) { return edge.flow <= 0; });
    for (const schedule::Edge& edge : topology.edges) {
      if (edge.from != schedule::kCoordinator) workers_[edge.from]->next.push_back(static_cast<int>(edge.to));
    }
    perform(scheduler_.step(schedule::SetTopology{std::move(topology)}));

    if (replays()) return;
    for (const Lengths& lengths : clients_.lengths()) {
      if (fits(lengths)) context_ = std::max(context_, lengths.prompt_tokens + lengths.output_tokens);
    }
    if (context_ == 0) {
      throw InputError("no request fits: the layout's KV memory holds {} tokens",
                       scheduler_.longest_context());
    }
  }

  Result simulate() {
    Result result = run();
    result.counters = scheduler_.counters();
    for (StageResult& stage : result.stages) stage.stored_bytes = disks_.stored_bytes(stage.machine);
    return result;
  }

 private:
  [[nodiscard]] bool replays() const { return !options_.replay.conversations.empty(); }
  [[nodiscard]] bool has_more_requests() const override {
    return replays() ? agents_.next_due_s().has_value() : Driver::has_more_requests();
  }

  void begin() override { coordinate(); }

  void arrive() override {
    if (!replays()) submit();
    expect_arrival();
    coordinate();
  }

  void end_run(int machine) override {
    forward(machine);
    start(machine);
  }

  void report(Message* message) override {
    if (message->answer) perform(scheduler_.step(*std::exchange(message->answer, {})));
    take_results(message);
    coordinate();
  }

  [[nodiscard]] std::size_t open_requests() const override { return open_.size(); }
  [[nodiscard]] int running() const override { return scheduler_.counters().running; }
  [[nodiscard]] double kv_share(int machine) override {
    return scheduler_.use(machine).used_blocks / static_cast<double>(plan_.nodes[machine].kv_blocks);
  }

  [[nodiscard]] bool fits(const Lengths& lengths) const {
    return lengths.prompt_tokens + lengths.output_tokens <= scheduler_.longest_context();
  }

  void submit() {
    const std::optional<Lengths> lengths = clients_.next_request(open_.size());
    if (!lengths) return;
    if (!fits(*lengths)) {
      recorder_.failed();
      return;
    }
    open_[++last_request_] = {*lengths, agenda_.now()};
    perform(scheduler_.step(
        schedule::Submit{.request = last_request_,
                         .prompt = std::vector(options_.drafts ? lengths->prompt_tokens : 0, kWord),
                         .prompt_tokens = lengths->prompt_tokens,
                         .max_tokens = context_ - lengths->prompt_tokens,
                         .stop_tokens = {kStop},
                         .cache_group = std::nullopt}));
  }

  void submit_due_turns() {
    while (agents_.next_due_s().value_or(INFINITY) <= agenda_.now()) {
      const Agents::Request turn = agents_.take();
      if (turn.lengths.prompt_tokens + turn.lengths.output_tokens >
          std::min(problem_.context_tokens, scheduler_.longest_context())) {
        recorder_.failed();
        agents_.end(turn.conversation, agenda_.now());
        continue;
      }
      open_[++last_request_] = {.lengths = turn.lengths, .since_s = agenda_.now(), .turn = turn};
      perform(scheduler_.step(schedule::Submit{.request = last_request_,
                                               .prompt = {turn.prompt.begin(), turn.prompt.end()},
                                               .max_tokens = turn.lengths.output_tokens,
                                               .stop_tokens = {kStop}}));
    }
    if (const std::optional<double> due_s = agents_.next_due_s();
        due_s && due_s != std::exchange(woken_at_s_, due_s))
      agenda_.add(*due_s, {Event::kArrival});
  }

  void answer_at(double time_s, schedule::Event answer) {
    Message* message = new_message(0);
    message->answer = std::move(answer);
    agenda_.add(time_s, {Event::kDelivery, cluster::kCoordinator, message});
  }

  void coordinate() {
    submit_due_turns();
    // To the scheduler, a queue this long is an endless one.
    const int wanted = clients_.is_saturating()
                           ? std::min(256 + 9 * scheduler_.counters().running, kMaxOpenRequests / 2)
                           : options_.concurrency;
    while (!replays() && std::ssize(open_) < wanted && !clients_.exhausted()) submit();
    perform(scheduler_.dispatch());
    if (options_.audit) scheduler_.audit();
  }

  void perform(std::vector<schedule::Action> actions) {
    for (schedule::Action& action : actions) std::visit([&](auto& one) { perform(one); }, action);
  }

  void perform(schedule::Dispatch& dispatch) {
    Message* message = new_message(0);
    message->passes.reserve(dispatch.passes.size());
    for (Pass& pass : dispatch.passes) {
      if (pass.opens) {
        Client& client = open_.at(pass.request);
        client.prompt_tokens = client.lengths.prompt_tokens + client.received;
        if (!std::exchange(client.started, true) && clients_.is_saturating() && !replays())
          client.since_s = agenda_.now();
      }
      add(*message, std::move(pass));
    }
    send(cluster::kCoordinator, static_cast<int>(dispatch.stage), message);
  }

  void perform(const schedule::Draft& draft) {
    const auto [acceptance, guess_s] = *options_.drafts;
    schedule::Drafted drafted{draft.request, draft.order};
    for (int i = 0; i < draft.count; ++i)
      drafted.guesses.push_back(
          {random_.uniform() < acceptance ? kWord : kWrongGuess, static_cast<float>(acceptance)});
    drafted.guess_s = guess_s;
    drafter_free_s_ = std::max(drafter_free_s_, agenda_.now()) + draft.count * guess_s;
    answer_at(drafter_free_s_, std::move(drafted));
  }

  void perform(const schedule::Emit& emit) {
    Client& client = open_.at(emit.request);
    const double waited_s = agenda_.now() - std::exchange(client.since_s, agenda_.now());
    if (client.received++ == 0) {
      client.first_token_s = waited_s;
      recorder_.first_token(waited_s, client.lengths.prompt_tokens, true);
    } else {
      recorder_.next_token(waited_s);
    }
  }

  void perform(const schedule::Finish& finish) {
    const auto ended = open_.extract(finish.request);
    MILLRACE_CHECK(ended && ended.mapped().received == ended.mapped().lengths.output_tokens);
    recorder_.completed();
    const Client& client = ended.mapped();
    if (!client.turn) return;
    if (!client.turn->is_first) recorder_.later_turn(client.first_token_s, agenda_.now() - client.arrived_s);
    agents_.end(client.turn->conversation, agenda_.now());
  }

  void perform(const schedule::Redraw& /*no simulated request has a screen*/) {}
  void perform(const schedule::Release& /*takes no time*/) {}
  void perform(const schedule::Keep& /*nothing is evicted*/) {}

  void perform(const schedule::Save& save) {
    disks_.save(*save.route, save.segments);
    for (const schedule::Hop& hop : *save.route)
      answer_at(agenda_.now(), schedule::Saved{save.sequence, hop.stage});
  }

  void perform(const schedule::Restore& restore) {
    for (const schedule::Hop& hop : *restore.route)
      answer_at(agenda_.now() + disks_.restoring_s(hop.stage, restore.segments),
                schedule::Restored{restore.sequence, hop.stage});
  }

  // A pass may outlive its request, if it was preempted and then finished elsewhere.
  [[nodiscard]] bool is_last_step(const Pass& pass, int row = 0) const {
    const auto client = open_.find(pass.request);
    if (client == open_.end()) return true;
    const Lengths& lengths = client->second.lengths;
    return pass.position + pass.count - pass.drafts + row + 1 >=
           lengths.prompt_tokens + lengths.output_tokens;
  }

  void take_results(Message* message) {
    for (const Pass& pass : message->passes) {
      disks_.save(*pass.route, pass.saves);
      schedule::PassDone done{pass.sequence, pass.position};
      for (int row = 0; pass.samples && row <= accepted_drafts(pass); ++row) {
        done.tokens.push_back(is_last_step(pass, row) ? kStop : kWord);
        if (done.tokens.back() == kStop) break;
      }
      done.continues = pass.run_ahead > 0;
      perform(scheduler_.step(std::move(done)));
    }
    spare_.push_back(message);
  }

  Message* new_message(int layer) {
    if (spare_.empty()) spare_.push_back(&messages_.emplace_back());
    Message* message = spare_.back();
    spare_.pop_back();
    message->passes.clear();
    message->slices.clear();
    message->bulk = {};
    message->load = {};
    message->layer = layer;
    return message;
  }

  void add(Message& message, Pass pass) {
    message.bulk.add(pass);
    message.load.samples += pass.samples ? 1 + pass.drafts : 0;
    if (pass.count == 1 && pass.samples && pass.position > 0) {
      ++message.load.decodes;
      message.load.decode_context += pass.position;
    } else {
      const auto client = open_.find(pass.request);
      const int whole =
          std::max(pass.position + pass.count, client == open_.end() ? 0 : client->second.prompt_tokens);
      message.load.prompt_tokens += pass.count;
      message.load.prompt_context += static_cast<double>(pass.count) * pass.position;
      message.slices.push_back(
          {static_cast<double>(pass.count), static_cast<double>(whole), pass.position > 0});
    }
    message.passes.push_back(std::move(pass));
  }

  void send(int from, int to, Message* message) {
    double arrival_s = agenda_.now();
    if (from != to) {
      const auto [entry, is_new] = wires_[from + 1].try_emplace(to);
      if (is_new) {
        const schedule::Edge edge = edge_between(problem_, from, to, message->layer);
        const bool returns = from != cluster::kCoordinator && message->layer == 0;
        entry->second = {edge.latency_s, returns ? 0 : edge.token_s};
      }
      arrival_s = entry->second.send(agenda_.now(), message->bulk.tokens);
    }
    agenda_.add(arrival_s, {Event::kDelivery, to, message});
  }

  // Whether a message that reaches the last stage holds a void pass. A guessed pass travels alone.
  bool is_void(const Message& message) {
    for (const Pass& pass : message.passes) {
      const auto client = open_.find(pass.request);
      if (client == open_.end() || !pass.samples) continue;
      int& sampled = client->second.sampled;
      if (pass.guessed && (pass.position != sampled || pass.tokens[0] != kWord)) return true;
      const int accepted = accepted_drafts(pass);
      sampled = is_last_step(pass, accepted) ? 0 : pass.position + pass.count - pass.drafts + accepted;
    }
    return false;
  }

  void receive(int machine, Message* message) override {
    Worker& worker = *workers_[machine];
    if (options_.drafts && worker.layers.end == problem_.model.layers && is_void(*message))
      return spare_.push_back(message);
    if (message->bulk.tokens <= worker.limits.tokens && message->bulk.decodes <= worker.limits.decodes) {
      worker.queue.push(message->bulk, true, message);
    } else {
      for (std::size_t i = 0; i < message->passes.size(); ++i) {
        Message* single = new_message(message->layer);
        add(*single, std::move(message->passes[i]));
        worker.queue.push(single->bulk, i == 0, single);
      }
      spare_.push_back(message);
    }
    start(machine);
  }

  void start(int machine) {
    Worker& worker = *workers_[machine];
    if (!worker.running.empty() || worker.queue.empty()) return;
    worker.running = worker.queue.pop();

    // Passes join the run at the layer where they enter.
    by_layer_ = worker.running;
    if (by_layer_.size() > 1) std::ranges::stable_sort(by_layer_, {}, &Message::layer);
    Load load;
    slices_.clear();
    double seconds = 0;
    for (std::size_t i = 0; i < by_layer_.size(); ++i) {
      const Message& message = *by_layer_[i];
      load += message.load;
      slices_.insert(slices_.end(), message.slices.begin(), message.slices.end());
      const LayerRange layers{message.layer,
                              i + 1 < by_layer_.size() ? by_layer_[i + 1]->layer : worker.layers.end};
      if (!layers.empty()) seconds += worker.costs.layers_s(layers, load, slices_);
    }
    seconds += worker.costs.once_s(load);
    if (worker.jitter > 0) seconds *= draw_slowness(worker.jitter, random_);
    begin_run(machine, seconds, static_cast<int>(load.decodes), static_cast<int>(load.prompt_tokens));
  }

  void forward(int machine) {
    Worker& worker = *workers_[machine];
    const bool is_last = worker.layers.end == problem_.model.layers;
    const auto runs_ahead = [](const Pass& pass) { return pass.run_ahead > 0; };
    Message* first = worker.running.front();
    if (worker.running.size() == 1 && worker.next.size() == 1 &&
        !(is_last && std::ranges::any_of(first->passes, runs_ahead))) {
      first->layer = worker.layers.end;
      send(machine, worker.next.front(), first);
    } else {
      regroup(machine, is_last);
    }
    worker.running.clear();
  }

  // Sends one message to each stage that comes next for some pass.
  void regroup(int machine, bool is_last) {
    const Worker& worker = *workers_[machine];
    std::map<int, Message*> onward;
    const auto post = [&](schedule::StageId to, int layer, Pass pass) {
      Message*& message = onward[static_cast<int>(to)];
      if (!message) message = new_message(layer);
      add(*message, std::move(pass));
    };
    for (Message* message : worker.running) {
      for (Pass& pass : message->passes) {
        if (is_last && pass.run_ahead > 0 && is_last_step(pass)) pass.run_ahead = 0;
        if (is_last && pass.run_ahead > 0) {
          Pass step = pass;
          step.saves.clear();
          ++step.position;
          --step.run_ahead;
          post(pass.route->front().stage, 0, std::move(step));
        }
        const auto hop =
            std::ranges::find(*pass.route, static_cast<schedule::StageId>(machine), &schedule::Hop::stage);
        const schedule::StageId to = is_last ? schedule::kCoordinator : (hop + 1)->stage;
        post(to, worker.layers.end, std::move(pass));
      }
      spare_.push_back(message);
    }
    for (const auto& [to, message] : onward) send(machine, to, message);
  }

  const plan::Plan& plan_;
  Random random_;
  Agents agents_;
  Disks disks_;
  schedule::Scheduler scheduler_;
  std::vector<std::optional<Worker>> workers_;
  // The outgoing links of the coordinator, and then those of each machine.
  std::vector<std::map<int, Wire>> wires_;
  std::unordered_map<schedule::RequestId, Client> open_;
  schedule::RequestId last_request_ = 0;
  int context_ = 0;  // Every request may run to this length, for all that the scheduler knows.
  std::optional<double> woken_at_s_;  // The latest time for which a turn's arrival is on the agenda.
  double drafter_free_s_ = 0;
  std::deque<Message> messages_;
  std::vector<Message*> spare_;
  std::vector<Message*> by_layer_;
  std::vector<Slice> slices_;
};

}  // namespace

Result simulate_millrace(const plan::Problem& problem, const plan::Plan& plan, const Options& options) {
  return MillracePolicy(problem, plan, options).simulate();
}

}  // namespace millrace::sim
