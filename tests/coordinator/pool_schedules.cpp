// Drives the pool through seeded schedules of joins, losses, drains, model changes and restarts:
// pool_schedules COUNT [FIRST_SEED].
//
// The workers that stay always have the memory for every model, so no request may fail. One that is open when
// the coordinator dies is sent again, as a batch's line would be.
#include <cstdlib>
#include <format>
#include <iostream>
#include <list>

#include "base/log.h"
#include "model/hyperparameters.h"
#include "pretend_worker.h"

namespace millrace::coordinator {
namespace {

constexpr int kContext = 64;
constexpr int kModels = 4;  // The last embeds.
constexpr std::uint64_t kEmbedderBytes = 1'000'000;
constexpr std::uint64_t kBytesForModel = 7'000'000;  // Of the pool's memory, well over what any needs.
constexpr double kFaultyS = 40;
constexpr double kLongestS = 400;

std::shared_ptr<const Listing> listing_of(int number) {
  static const std::vector<std::shared_ptr<const Listing>> kListings = [] {
    std::vector<std::shared_ptr<const Listing>> all;
    for (int i = 0; i < kModels; ++i) {
      Listing listing;
      listing.hash = std::to_string(i);
      listing.shape = shape_of({.name = "pretend",
                                .family = &model::family_named("llama"),
                                .layers = 4 + i,
                                .width = 128,
                                .heads = 2,
                                .kv_heads = 2,
                                .head_size = 64,
                                .feed_forward = 512,
                                .vocabulary = 256,
                                .context = kContext,
                                .norm_epsilon = 1e-5F,
                                .rope = model::Rope{.dimensions = 64}},
                               model::Quantization::kF16);
      for (const model::Part& part : listing.shape.parts({0, listing.shape.layers})) listing.parts[part] = {};
      all.push_back(std::make_shared<const Listing>(std::move(listing)));
    }
    return all;
  }();
  return kListings[number];
}

class Schedule final : World {
 public:
  using World::tally;
  using World::World;
  Schedule(const Schedule&) = delete;
  Schedule& operator=(const Schedule&) = delete;
  ~Schedule() override { pool.reset(); }

  // Returns a fingerprint of when each reply ended.
  std::uint64_t run() {
    served_[static_cast<int>(random.below(kModels))];
    for (int more = static_cast<int>(random.below(3)); more > 0; --more)
      served_[static_cast<int>(random.below(kModels))];
    keep_enough_workers();
    start_coordinator();
    tick();
    for (int i = 4 + static_cast<int>(random.below(8)); i > 0; --i)
      at(kFaultyS * random.uniform(), [this] { submit(); });
    for (int i = 1 + static_cast<int>(random.below(7)); i > 0; --i)
      at(kFaultyS * random.uniform(), [this] { disturb(); });
    const auto is_draining = [](const PretendWorker& worker) {
      return worker.is_alive() && !worker.is_staying();
    };
    while (now_s() < kFaultyS || !clients_.empty() || std::ranges::any_of(workers_, is_draining)) {
      require(now_s() < kLongestS, clients_.empty() ? "every drain ends" : "every request ends");
      step();
    }
    return fingerprint_;
  }

 private:
  struct Served {
    ServedModel* host = nullptr;
    bool is_leaving = false;
  };
  struct Client {
    int model = 0;
    std::vector<Token> tokens;
    std::size_t prompt_tokens = 0;
    int max_tokens = 0;
    Turn turn;
  };

  // The real search takes seconds. This fills the machines in some order, or leaves well alone.
  [[nodiscard]] plan::Outcome answer(const Question& question) const override {
    const plan::Problem& problem = question.view.problem;
    const std::uint64_t whim = mix(static_cast<std::uint64_t>(1e6 * now_s()));
    if (problem.cluster.size() == 0) return plan::NoFit{.message = "no worker is left"};
    plan::Outcome current = score_remains(problem, question.view.held);
    if (std::holds_alternative<plan::Plan>(current) && whim % 4 != 0) return current;
    plan::Layout layout(problem.cluster.size());
    for (int i = 0, begin = 0; i < problem.cluster.size(); ++i) {
      const int machine = static_cast<int>((whim / 4 + i) % problem.cluster.size());
      int end = begin;
      while (end < problem.model.layers && problem.cluster.machine(machine).max_layers != 0 &&
             plan::holding_of(problem, machine, {begin, end + 1}).kv_blocks * kKvBlockTokens >= kContext)
        ++end;
      if (end > begin) layout[machine].layers = {begin, end};
      begin = end % problem.model.layers;
    }
    plan::Outcome proposed = score_remains(problem, layout);
    if (std::holds_alternative<plan::Plan>(proposed)) return proposed;
    // Only the real planner may say that nothing fits. With no time to search, it is quick and repeatable.
    return std::holds_alternative<plan::Plan>(current) ? current
                                                       : plan::make_plan(problem, {.time_limit_s = 0});
  }

  void tick() {
    if (pool) pool->tick();
    std::erase_if(served_, [&](const auto& entry) {
      if (!entry.second.is_leaving || std::ranges::count(clients_, entry.first, &Client::model) > 0)
        return false;
      if (pool) pool->remove(*entry.second.host);
      return true;
    });
    at(now_s() + kTickS, [this] { tick(); });
  }

  void keep_enough_workers() {
    const auto staying_bytes = [&] {
      std::uint64_t bytes = 0;
      for (const PretendWorker& worker : workers_) bytes += worker.is_staying() ? worker.memory_bytes() : 0;
      return bytes;
    };
    while (staying_bytes() < served_.size() * kBytesForModel) add_worker();
  }

  void add_worker() {
    ++tally["joins"];
    workers_.emplace_back(static_cast<World&>(*this), std::format("w{}", workers_.size()),
                          2'500'000 + random.below(9'000'000));
  }

  void enlist(int model) {
    const std::string name = std::to_string(model);
    if (model == kModels - 1) {
      served_[model].host = &pool->add(name, listing_of(model), {1, kContext, 1, kEmbedderBytes});
    } else {
      served_[model].host = &pool->add(
          name, listing_of(model), {.context_tokens = kContext, .scheduling = {.max_drafts = 0}}, nullptr);
    }
  }

  void start_coordinator() {
    pool = std::make_unique<Pool>(static_cast<World&>(*this));
    for (const auto& [model, served] : served_) enlist(model);
    for (auto client = clients_.begin(); client != clients_.end(); ++client) send(client);
  }

  void submit() {
    const auto model = std::next(served_.begin(), static_cast<int>(random.below(served_.size())));
    if (model->second.is_leaving) return;
    ++tally["requests"];
    Client client{.model = model->first,
                  .max_tokens = 1 + static_cast<int>(random.below(30)),
                  .turn = {one_in(2) ? "a" : "b", 0, one_in(4)}};
    client.tokens.assign(client.prompt_tokens = 1 + random.below(32), static_cast<Token>(random.below(2)));
    clients_.push_front(client);
    if (pool) send(clients_.begin());
  }

  void send(std::list<Client>::iterator client) {
    client->tokens.resize(client->prompt_tokens);
    const auto end = [this, client] {
      fingerprint_ = mix(fingerprint_ + static_cast<std::uint64_t>(1e6 * now_s()));
      clients_.erase(client);
    };
    ServedModel* host = served_.at(client->model).host;
    if (auto* embedder = dynamic_cast<EmbeddingService*>(host)) {
      const std::vector<Passage> passages(client->max_tokens, {client->tokens});
      embedder->submit(
          {passages, client->turn, [=](const std::vector<float>& values, const std::string& failure) {
             require(failure.empty(), "no request fails: " + failure);
             require(
                 values == std::vector(client->max_tokens, static_cast<float>(next_token(client->tokens))),
                 "embeddings are right");
             end();
           }});
      return;
    }
    Generation generation;
    generation.prompt = client->tokens;
    generation.max_tokens = client->max_tokens;
    generation.cache_group = "";
    generation.turn = client->turn;
    generation.on_token = [client](const sample::Choice& choice) {
      require(choice.token == next_token(client->tokens), "a reply equals the undisturbed one");
      client->tokens.push_back(choice.token);
    };
    generation.on_end = [=](const Outcome& outcome) {
      require(outcome.ending == Ending::kLength, "no request fails: " + outcome.message);
      require(client->tokens.size() == client->prompt_tokens + client->max_tokens, "a reply is whole");
      end();
    };
    dynamic_cast<Service&>(*host).submit(std::move(generation));
  }

  // A replacement comes first, and has had time to join.
  void take_away(PretendWorker& victim, void (PretendWorker::*how)(), const char* what) {
    if (!victim.is_staying()) return;
    std::uint64_t rest = 0;
    for (const PretendWorker& worker : workers_)
      rest += worker.is_staying() && &worker != &victim ? worker.memory_bytes() : 0;
    if (rest < served_.size() * kBytesForModel) {
      add_worker();
      return at(now_s() + 1, [=, this, &victim] { take_away(victim, how, what); });
    }
    ++tally[what];
    (victim.*how)();
  }

  void disturb() {
    PretendWorker& victim = *std::next(workers_.begin(), static_cast<int>(random.below(workers_.size())));
    const int model = static_cast<int>(random.below(kModels));
    const std::uint64_t kind = random.below(7);
    log::info("at {:.2f} s: disturbance {}, of model {} or a worker of {} B", now_s(), kind, model,
              victim.memory_bytes());
    switch (kind) {
      case 0:
        return add_worker();
      case 1:
        return take_away(victim, &PretendWorker::kill, "workers killed");
      case 2:
        return take_away(victim, &PretendWorker::drain, "drains");
      case 3:
        ++tally["connections cut"];
        return victim.cut_one_connection();
      case 4:
        if (!pool) return;
        ++tally["restarts"];
        pool.reset();
        return after(5, [this] { start_coordinator(); });
      default:
        if (!served_.contains(model)) {
          ++tally["models added"];
          served_[model];
          keep_enough_workers();
          if (pool) enlist(model);
        } else if (std::ranges::count(served_, false,
                                      [](const auto& entry) { return entry.second.is_leaving; }) > 1) {
          ++tally["models removed"];
          served_[model].is_leaving = true;
        }
    }
  }

  std::list<PretendWorker> workers_;
  std::map<int, Served> served_;
  std::list<Client> clients_;
  std::uint64_t fingerprint_ = 0;
};

}  // namespace
}  // namespace millrace::coordinator

int main(int argc, char** argv) {
  using namespace millrace::coordinator;
  setenv("MILLRACE_LOG", "critical", 0);
  const std::uint64_t count = argc > 1 ? std::stoull(argv[1]) : 10'000;
  const std::uint64_t first = argc > 2 ? std::stoull(argv[2]) : 0;
  std::map<std::string, std::uint64_t> tally;
  for (std::uint64_t seed = first; seed < first + count; ++seed) {
    try {
      Schedule schedule(seed);
      const std::uint64_t fingerprint = schedule.run();
      for (const auto& [what, times] : schedule.tally) tally[what] += times;
      require(seed % 50 != 0 || Schedule(seed).run() == fingerprint, "a schedule replays from its seed");
    } catch (const std::exception& error) {
      std::cerr << "Seed " << seed << " breaks the rule that " << error.what() << ".\n";
      return 1;
    }
  }
  std::cout << count << " schedules of a pool: every request ended once, with the undisturbed reply.\n";
  for (const auto& [what, times] : tally) std::cout << "  " << what << ": " << times << '\n';
  constexpr std::size_t kKindsOfEvent = 9;
  return tally.size() == kKindsOfEvent || count < 100 ? 0 : 1;
}
