// Drives a coordinator and its workers, both the real code, through seeded schedules of faults:
// pool_schedules COUNT [FIRST_SEED]. With MILLRACE_LOG=info, one seed tells its story.
//
// Every fault mends within two minutes, so no request may fail. In a few schedules a machine that is needed
// never returns, and there a request may get an error, but only after the whole wait. One that is open when
// the coordinator dies is sent again, as a batch's line would be.
#include <cstdlib>
#include <format>
#include <iostream>
#include <nlohmann/json.hpp>

#include "base/log.h"
#include "coordinator/pool.h"
#include "toy_machine.h"
#include "toy_models.h"

namespace millrace::toy {
namespace {

using namespace coordinator;

constexpr double kFaultyS = 16;
constexpr double kLongestS = 600;
constexpr double kMaxWaitS = PoolOptions().max_wait_s;

class Schedule final : World {
 public:
  using World::tally;
  using World::World;
  Schedule(const Schedule&) = delete;
  Schedule& operator=(const Schedule&) = delete;
  ~Schedule() {
    stop_coordinator(false);
    machines_.clear();
    clear_agenda();
  }

  // Returns a fingerprint of when each reply ended.
  std::uint64_t run() {
    for (int number = 0; number < kModels - 1; ++number)
      lab_.footprints.push_back(&model_spec(number)->footprints.at(kContextTokens));
    for (int count = one_in(2) ? 1 : 2 + below(2); count > 0; --count) served_[below(kModels)];
    start_coordinator();
    while (!is_enough(nullptr) || one_in(3)) add_machine();
    for (int count = 2 + below(6); count > 0; --count) at(kFaultyS * random.uniform(), [this] { submit(); });
    for (int count = 1 + below(5); count > 0; --count) at(kFaultyS * random.uniform(), [this] { disturb(); });
    for (at(kFaultyS, [] {});
         now_s() < kFaultyS || !clients_.empty() || std::ranges::any_of(machines_, &Machine::is_draining);
         step())
      if (now_s() > kLongestS) report_hang();
    return fingerprint_;
  }

 private:
  struct Served {
    ManagedModel* model = nullptr;
    int announced_context = 0;
    bool is_leaving = false;
  };
  struct Client {
    int model = 0;
    std::vector<Token> tokens;
    std::size_t prompt_tokens = 0;
    int max_tokens = 0;
    Turn turn;
    std::optional<double> sent_s;
    bool was_cut_short = false;  // It is a batch's line, which is sent again once the model is whole.
  };
  using ClientPlace = std::list<Client>::iterator;

  void tell_state(const Client& client) const {
    if (!log::enabled(log::Level::kInfo)) return;
    log::info("a request of {} tokens is at {}; its model is {}", client.prompt_tokens, client.tokens.size(),
              dump_json(served_.at(client.model).model->describe()));
    for (const auto& [id, stage] : pool_->cluster().stages) {
      log::info("model {} has layers [{}, {}) on worker {} in state {}, with {} B", stage.model,
                stage.layers.begin, stage.layers.end, stage.leader(), static_cast<int>(stage.state),
                stage.members[0].device_bytes);
    }
  }

  void report_hang() const {
    require(!clients_.empty(), "every drain ends");
    tell_state(clients_.front());
    require(false, "every request ends");
  }

  int below(int bound) { return static_cast<int>(random.below(bound)); }

  // Whether the machines that stay could serve any one model.
  [[nodiscard]] bool is_enough(const Machine* without) const {
    std::uint64_t bytes = 0;
    for (const Machine& machine : machines_)
      bytes += machine.is_staying() && &machine != without && !machine.only_drafts()
                   ? machine.memory_bytes - kWastedBytes
                   : 0;
    return bytes >= kEnoughBytes;
  }

  std::shared_ptr<Disk> new_disk() { return one_in(20) ? nullptr : std::make_shared<Disk>(lab_.world); }

  void add_machine() {
    ++tally["joins"];
    machines_.emplace_back(lab_, std::format("w{}", machines_.size()), 900'000 + random.below(3'000'000),
                           new_disk());
  }

  void start_drafter(std::uint64_t bytes) {
    if (!processes.contains(std::string(kDrafterName) + ":1"))
      machines_.emplace_back(lab_, kDrafterName, bytes, nullptr);
  }

  void enlist(int number) {
    Served& served = served_[number];
    served.announced_context = 0;
    if (model_spec(number)->embeds()) {
      served.model = &pool_->add_embedding_model(model_spec(number));
    } else {
      served.model = &pool_->add_language_model(model_spec(number), draft_spec(number));
    }
    if (draft_spec(number)) start_drafter(draft_spec(number)->whole->members[0].device_bytes);
  }

  void start_coordinator() {
    coordinator_ = Process::start(*this, kCoordinatorAddress);
    coordinator_->longest_work_s = 0.3;
    const auto layout = [this](const Question& question) { return find_layout(question, random.next()); };
    pool_.emplace(*coordinator_, PoolOptions{.first_wait_s = kMaxWaitS}, Searches{layout, false});
    coordinator_->listen([this](std::unique_ptr<wire::Connection> connection, wire::Message& first) {
      pool_->join(std::move(connection), std::move(*first.AsJoin()));
    });
    coordinator_->tick_with([this] { tick(); });
    for (const auto& [number, served] : served_) enlist(number);
  }

  void stop_coordinator(bool loses_power) {
    if (!pool_) return;
    coordinator_->end(loses_power);
    pool_.reset();
    for (Client& client : clients_) client.sent_s.reset();
  }

  void tick() {
    for (const auto& [number, served] : served_) {
      if (served.model == nullptr) enlist(number);
    }
    for (auto client = clients_.begin(); client != clients_.end(); ++client) {
      const bool is_deferred = client->was_cut_short && served_.at(client->model).model->health().is_reduced;
      if (!client->sent_s && !is_deferred) send(client);
    }
    pool_->tick();
    for (auto& [number, served] : served_) {
      if (!served.model->has_served()) continue;
      const int context = served.model->context_tokens();
      require(context >= served.announced_context, "an announced context never shrinks");
      if (served.announced_context > 0 && context > served.announced_context) ++tally["contexts that grew"];
      served.announced_context = context;
      if (const auto* language = dynamic_cast<const LanguageModel*>(served.model)) {
        const schedule::Counters counters = language->scheduler().counters();
        if (counters.fetched_tokens > 0) happened_.insert("schedules with KV from another worker");
        if (counters.failed_restores > 0) happened_.insert("schedules with a failed restore");
      }
      if (served.model->is_whole()) continue;
      const Health health = served.model->health();
      if (health.is_reduced) happened_.insert("schedules with a reduced context");
      if (health.state == ModelState::kSleeping) happened_.insert("schedules with a sleeping model");
    }
    for (const std::string& what : happened_) tally[what] = 1;
    std::erase_if(served_, [&](const auto& entry) {
      if (!entry.second.is_leaving || std::ranges::count(clients_, entry.first, &Client::model) > 0)
        return false;
      pool_->remove(*entry.second.model);
      return true;
    });
  }

  void submit() {
    const auto model = std::next(served_.begin(), below(static_cast<int>(served_.size())));
    if (model->second.is_leaving) return;
    ++tally["requests"];
    Client client{.model = model->first,
                  .max_tokens = 1 + below(24),
                  .turn = {one_in(2) ? "a" : "b", 0, !loses_a_machine_ && one_in(4)}};
    client.prompt_tokens = 1 + below(kContextTokens - 20);
    client.tokens.assign(client.prompt_tokens, 1 + below(2));
    // The request may be the next turn of an earlier one, or an edit of it.
    if (one_in(2)) {
      const std::size_t kept = std::min(latest_tokens_.size(), client.prompt_tokens);
      std::copy_n(latest_tokens_.begin(), one_in(2) ? kept : random.below(kept + 1), client.tokens.begin());
    }
    clients_.push_back(client);
  }

  void end(ClientPlace client) {
    fingerprint_ = mix(fingerprint_ + static_cast<std::uint64_t>(1e6 * now_s()));
    latest_tokens_ = client->tokens;
    clients_.erase(client);
  }

  void refused(ClientPlace client, const std::string& cause) {
    ++tally["refusals after the whole wait"];
    tell_state(*client);
    require(loses_a_machine_ && !is_enough(nullptr), "no request fails that could be served: " + cause);
    require(now_s() >= *client->sent_s + kMaxWaitS - 1,
            "a request is refused only after the whole wait: " + cause);
    require(cause.find("missing") != std::string::npos || served_.at(client->model).announced_context == 0 ||
                served_.size() > 1,
            "a refusal names the missing machine: " + cause);
    end(client);
  }

  void send(ClientPlace client) {
    client->sent_s = now_s();
    client->tokens.resize(client->prompt_tokens);
    ManagedModel* model = served_.at(client->model).model;
    if (auto* embedder = dynamic_cast<EmbeddingService*>(model)) {
      const auto on_end = [this, client](const std::vector<float>& values, const std::string& failure) {
        if (!failure.empty()) return refused(client, failure);
        require(values == std::vector(client->max_tokens, static_cast<float>(next_token(client->tokens))),
                "embeddings are right");
        end(client);
      };
      embedder->submit({std::vector<Passage>(client->max_tokens, {client->tokens}), client->turn, on_end});
      return;
    }
    Generation generation{.prompt = client->tokens,
                          .max_tokens = client->max_tokens,
                          .sampling = {.temperature = 0},
                          .cache_group = "",
                          .turn = client->turn};
    generation.on_token = [client](const sample::Choice& choice) {
      require(choice.token == next_token(client->tokens), "a reply equals the undisturbed one");
      client->tokens.push_back(choice.token);
    };
    const int announced = model->has_served() ? model->context_tokens() : 0;
    generation.on_end = [this, client, model, announced](const Outcome& outcome) {
      client->was_cut_short = outcome.ending == Ending::kCutShort && client->turn.is_batch;
      if (client->was_cut_short) return client->sent_s.reset();
      if (outcome.ending == Ending::kEndOfContext) {
        require(std::ssize(client->tokens) >= (announced > 0 ? announced : model->spec()->contexts.back()),
                "no reply is cut short of the announced context");
      } else if (outcome.ending == Ending::kLength) {
        require(client->tokens.size() == client->prompt_tokens + client->max_tokens,
                "no reply is cut in silence");
      } else {
        return refused(client, outcome.message);
      }
      end(client);
    };
    dynamic_cast<Service&>(*model).submit(std::move(generation));
  }

  // A machine that is needed is replaced before long, unless this is a schedule in which one is lost for
  // good.
  void replace(const Machine& victim) {
    if (victim.only_drafts())
      return at(now_s() + draw_s(40), [this, bytes = victim.memory_bytes] { start_drafter(bytes); });
    if (loses_a_machine_ || (is_enough(&victim) && one_in(2))) return;
    at(now_s() + draw_s(40), [this, name = victim.name, bytes = victim.memory_bytes, disk = victim.disk] {
      const bool is_taken = processes.contains(name + ":1");
      const bool keeps_disk = !is_taken && disk && !one_in(3);
      if (keeps_disk && one_in(3)) disk->damage();
      machines_.emplace_back(lab_, is_taken ? std::format("w{}", machines_.size()) : name, bytes,
                             keeps_disk ? disk : new_disk());
    });
  }

  void cut_link(const std::string& a, const std::string& b) {
    if (a == b) return;
    const auto cut = cuts.insert(std::minmax(a, b));
    for (const auto& [address, process] : processes) process->notice_silence();
    at(now_s() + draw_s(60), [this, cut] { cuts.erase(cut); });
  }

  void change_models() {
    const int number = below(kModels);
    const auto stays = [](const auto& entry) { return !entry.second.is_leaving; };
    if (!served_.contains(number)) {
      ++tally["models added"];
      served_[number];
    } else if (std::ranges::count_if(served_, stays) > 1) {
      ++tally["models removed"];
      served_[number].is_leaving = true;
    }
  }

  void disturb() {
    const auto pick = [&]() -> Machine& {
      return *std::next(machines_.begin(), below(static_cast<int>(machines_.size())));
    };
    Machine& victim = pick();
    auto happens = [&, kind = below(15), next = 0](const char* what) mutable {
      if (kind != next++) return false;
      log::info("at {:.2f} s, {}, of {} with {} B", now_s(), what, victim.name, victim.memory_bytes);
      ++tally[what];
      return true;
    };
    if (!victim.is_staying()) return;
    if (happens("late joins")) return add_machine();
    if (happens("kills")) {
      replace(victim);
      return victim.stop(one_in(2));
    }
    if (happens("drains")) {
      replace(victim);
      return victim.drain();
    }
    if (happens("short pauses")) return victim.process().freeze(8 * random.uniform());
    if (happens("long pauses")) return victim.process().freeze(draw_s(120));
    if (happens("connections reset")) return victim.process().reset_one_connection();
    if (happens("links cut"))
      return cut_link(victim.process().address(),
                      one_in(2) ? kCoordinatorAddress : pick().process().address());
    if (happens("faulty disks")) victim.failing_loads = 2;
    if (happens("full disks") && victim.disk) victim.disk->failing_writes = 1 + below(12);
    if (happens("damaged disks") && victim.disk) victim.disk->damage();
    if (happens("stores cleared") && pool_) pool_->clear_conversations();
    if (happens("faulty devices")) victim.failing_batches = 1 + below(3);
    if (happens("changes of models")) return change_models();
    if (happens("pauses of the coordinator")) return coordinator_->freeze(draw_s(20));
    if (happens("restarts") && pool_ && !loses_a_machine_) {
      stop_coordinator(one_in(4));
      at(now_s() + draw_s(5), [this] { start_coordinator(); });
    }
  }

  const bool loses_a_machine_ = one_in(40);
  Lab lab_{*this};
  std::list<Machine> machines_;
  std::shared_ptr<Process> coordinator_;
  std::optional<Pool> pool_;  // Empty while the coordinator is down.
  std::map<int, Served> served_;
  std::set<std::string> happened_;
  std::list<Client> clients_;
  std::vector<Token> latest_tokens_;  // The prompt and the reply of the request that ended last.
  std::uint64_t fingerprint_ = 0;
};

}  // namespace
}  // namespace millrace::toy

int main(int argc, char** argv) {
  using namespace millrace::toy;
  setenv("MILLRACE_LOG", "critical", 0);
  const std::uint64_t count = argc > 1 ? std::stoull(argv[1]) : 10'000;
  const std::uint64_t first = argc > 2 ? std::stoull(argv[2]) : 0;
  std::map<std::string, std::uint64_t> tally;
  int failures = 0;
  const auto report = [&](std::uint64_t seed, const std::string& rule) {
    std::cerr << "Seed " << seed << " breaks the rule that " << rule << ".\n";
    ++failures;
  };
  for (std::uint64_t seed = first; seed < first + count && failures < 10; ++seed) {
    try {
      Schedule schedule(seed);
      const std::uint64_t fingerprint = schedule.run();
      for (const auto& [what, times] : schedule.tally) tally[what] += times;
      require(seed % 100 != 0 || Schedule(seed).run() == fingerprint, "a schedule replays from its seed");
    } catch (const BrokenRule& broken) {
      report(seed, broken.rule);
    } catch (const std::exception& error) {
      report(seed, std::string("nothing throws: ") + error.what());
    }
  }
  if (failures > 0) return 1;
  std::cout << count
            << " schedules of a pool: every request that could be served got the undisturbed reply.\n";
  for (const auto& [what, times] : tally) std::cout << "  " << what << ": " << times << '\n';
  constexpr std::size_t kKindsOfEvent = 35;
  return tally.size() == kKindsOfEvent || count < 2000 ? 0 : 1;
}
