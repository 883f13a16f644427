// Helix's rules of execution: a request makes one pass with its whole prompt and then one for each output
// token, a link carries one pass at a time, and a machine runs one layer for one batch at a time.
#include <algorithm>
#include <deque>
#include <utility>

#include "cluster/costs.h"
#include "cluster/helix_costs.h"
#include "sim/driver.h"
#include "sim/helix_router.h"

namespace millrace::sim {
namespace {

constexpr double kIssueDelayS = 0.1;
constexpr int kInitialRequests = 20;
constexpr double kMostReservedShare = 0.8;
constexpr int kContextPerDecode = 1000;
constexpr double kBaselineKvShare = 0.5;  // The baselines ignore KV, so "saturating" has to leave them room.

// A request, and its one pass in flight.
struct Request {
  Lengths lengths;
  std::vector<HelixLink*> route;
  int decodes = 0;  // The number of decode passes begun; 0 during the prompt.
  std::size_t hop = 0;
  double issued_s = 0;
  double sent_s = 0;
  bool has_run = false;  // The pass has run a layer on the machine where it is now.

  [[nodiscard]] int tokens() const { return decodes == 0 ? lengths.prompt_tokens : 1; }
};

struct Machine {
  std::vector<std::vector<Request*>> queues;  // One for each layer held.
  std::size_t cursor = 0;
  std::vector<Request*> running;
  int uncopied_tokens = 0;
};

class HelixPolicy final : public Driver<Request> {
 public:
  HelixPolicy(const plan::Problem& problem, const plan::Plan& plan, const Options& options)
      : Driver(problem, plan, options),
        router_(problem, plan, options, clients_.is_open_loop()),
        machines_(plan.nodes.size()) {
    for (std::size_t i = 0; i < machines_.size(); ++i)
      machines_[i].queues.resize(plan.nodes[i].layers.size());
  }

 private:
  void begin() override {
    for (int i = 0, count = initial_requests(); i < count; ++i)
      agenda_.add(i * kIssueDelayS, {Event::kArrival});
  }

  [[nodiscard]] int running() const override { return static_cast<int>(open_requests()); }
  [[nodiscard]] double kv_share(int machine) override {
    return router_.node(machine).kv_used / router_.node(machine).kv_capacity;
  }
  [[nodiscard]] bool is_helix() const { return options_.policy == Policy::kHelix; }
  [[nodiscard]] bool feeds_by_kv() const { return is_helix() && clients_.is_saturating(); }
  [[nodiscard]] std::size_t open_requests() const override { return requests_.size() - spare_.size(); }

  [[nodiscard]] int initial_requests() const {
    if (!clients_.is_saturating()) return options_.concurrency;
    if (is_helix()) return kInitialRequests;
    const double fit =
        kBaselineKvShare * router_.least_layer_tokens() / workload_of(clients_.lengths()).resident();
    return static_cast<int>(std::clamp<double>(fit, 1, kMaxOpenRequests));
  }

  void issue_later() { agenda_.add(agenda_.now() + kIssueDelayS, {Event::kArrival}); }

  void arrive() override {
    const std::optional<Lengths> lengths = clients_.next_request(open_requests());
    if (!lengths) return;
    expect_arrival();
    Request request{*lengths};
    if (is_helix()) request.route = router_.reserve_route(lengths->prompt_tokens);
    if (is_helix() && request.route.empty()) {
      recorder_.failed();
      if (options_.concurrency > 0) issue_later();
      return;
    }
    if (spare_.empty()) spare_.push_back(&requests_.emplace_back());
    Request& slot = *spare_.back() = std::move(request);
    spare_.pop_back();
    begin_pass(slot);
  }

  void begin_pass(Request& request) {
    request.issued_s = agenda_.now();
    request.hop = 0;
    send(cluster::kCoordinator, request);
  }

  void send(int from, Request& request) {
    if (request.hop == request.route.size())
      request.route.push_back(router_.choose_link(from, agenda_.now()));
    HelixLink& link = *request.route[request.hop];
    request.sent_s = std::max(agenda_.now(), link.wire.free_at_s);
    agenda_.add(link.wire.send(agenda_.now(), request.tokens()), {Event::kDelivery, link.to, &request});
  }

  void report(Request* cargo) override {
    Request& request = *cargo;
    const double waited_s = agenda_.now() - request.issued_s;
    const bool was_prompt = request.decodes == 0;
    const bool ends = request.decodes == request.lengths.output_tokens;
    if (was_prompt) {
      recorder_.first_token(waited_s, request.lengths.prompt_tokens, false);
    } else {
      recorder_.next_token(waited_s);
    }
    if (ends) {
      end_request(request);
    } else {
      ++request.decodes;
      for (HelixLink* link : request.route) link->counter += is_helix() ? 1 / link->flow : 0;
      begin_pass(request);
    }
    const bool wants_another = feeds_by_kv()
                                   ? (was_prompt || ends) && router_.worst_layer_share() <= kMostReservedShare
                                   : ends && !clients_.is_open_loop();
    if (wants_another) issue_later();
  }

  void end_request(Request& request) {
    recorder_.completed();
    if (is_helix()) router_.release_route(request.route, request.lengths.prompt_tokens);
    const double tokens = request.lengths.prompt_tokens + request.lengths.output_tokens;
    for (const HelixLink* link : request.route) {
      if (link->layers > 0) router_.node(link->to).kv_used -= tokens * link->layers;
    }
    spare_.push_back(&request);
  }

  void receive(int index, Request* cargo) override {
    Request& request = *cargo;
    Machine& machine = machines_[index];
    const int layers = request.route[request.hop]->layers;
    machine.queues[machine.queues.size() - layers].push_back(&request);
    machine.uncopied_tokens += request.tokens();
    request.has_run = false;
    ++router_.node(index).waiting;
    router_.node(index).kv_used += static_cast<double>(request.tokens()) * layers;
    if (machine.running.empty()) start_run(index);
  }

  void start_run(int index) {
    Machine& machine = machines_[index];
    for (std::size_t tried = 0; machine.queues[machine.cursor].empty(); ++tried) {
      if (tried == machine.queues.size()) return;
      machine.cursor = (machine.cursor + 1) % machine.queues.size();
    }
    HelixNode& node = router_.node(index);
    int prompts = 0;
    int prompt_tokens = 0;
    int decodes = 0;
    double context = 0;
    const auto take = [&](Request* request) {
      const bool is_prompt = request->decodes == 0;
      const int length = request->lengths.prompt_tokens + request->decodes;
      const bool fits = is_prompt ? prompts < node.limits.prompt_max_requests &&
                                        prompt_tokens + length <= node.prompt_max_tokens
                                  : decodes < node.limits.decode_max_tokens &&
                                        context + length <= kContextPerDecode * node.limits.decode_max_tokens;
      if (!fits && !machine.running.empty()) return false;
      ++(is_prompt ? prompts : decodes);
      prompt_tokens += is_prompt ? length : 0;
      context += is_prompt ? 0 : length;
      node.waiting -= std::exchange(request->has_run, true) ? 0 : 1;
      machine.running.push_back(request);
      return true;
    };
    std::vector<Request*>& queue = machine.queues[machine.cursor];
    std::size_t kept = 0;
    for (Request* request : queue) {
      if (!take(request)) queue[kept++] = request;
    }
    queue.resize(kept);

    const cluster::Profile& profile = *problem_.cluster.machine(index).profile;
    const auto helix = cluster::HelixCosts::of(problem_.cluster.machine(index));
    const int layer = node.layers.begin + static_cast<int>(machine.cursor);
    const cluster::Totals size = problem_.model.totals({layer, layer + 1});
    double seconds = size.work * (helix ? helix->published_layer_s(decodes, prompt_tokens)
                                        : profile.prompt.at(prompt_tokens) + profile.decode.at(decodes)) +
                     size.attention * profile.context_s_per_token * context;
    if (layer >= node.layers.end - node.host_expert_layers) {
      seconds += static_cast<double>(size.expert_bytes) *
                 host_expert_seconds(problem_.cluster.machine(index).host, problem_.model.arithmetic,
                                     prompt_tokens + decodes);
    }
    if (machine.cursor == 0) {
      const auto bytes =
          static_cast<double>(std::exchange(machine.uncopied_tokens, 0) * problem_.model.activation_bytes());
      seconds += profile.batch_overhead_s + profile.copy_s_per_byte * bytes;
    }
    if (layer == 0) seconds += profile.embedding.at(prompt_tokens + decodes);
    if (layer + 1 == problem_.model.layers) seconds += profile.head.at(prompts + decodes);
    begin_run(index, seconds, decodes, prompt_tokens);
  }

  void end_run(int index) override {
    Machine& machine = machines_[index];
    machine.cursor = (machine.cursor + 1) % machine.queues.size();
    for (Request* request : machine.running) {
      if (machine.cursor > 0) {
        machine.queues[machine.cursor].push_back(request);
        continue;
      }
      HelixLink& came_by = *request->route[request->hop++];
      came_by.estimate_s = 0.8 * (agenda_.now() - request->sent_s) + 0.2 * came_by.estimate_s;
      send(index, *request);
    }
    machine.running.clear();
    start_run(index);
  }

  HelixRouter router_;
  std::vector<Machine> machines_;
  std::deque<Request> requests_;
  std::vector<Request*> spare_;
};

}  // namespace

Result simulate_helix(const plan::Problem& problem, const plan::Plan& plan, const Options& options) {
  return HelixPolicy(problem, plan, options).run();
}

}  // namespace millrace::sim
