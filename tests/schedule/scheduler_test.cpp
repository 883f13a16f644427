#include "schedule/scheduler.h"

#include <gmock/gmock.h>

#include <deque>
#include <map>
#include <numeric>

#include "base/error.h"
#include "schedule/stage_queue.h"

namespace millrace::schedule {
namespace {

using ::testing::ElementsAre;

Stage stage(StageId id, LayerRange layers, int kv_blocks = 1000) {
  return {id, layers, kv_blocks, [](const Load& load) { return 0.01 + 2e-4 * load.tokens(); }};
}

Topology chain(int stages, double latency_s = 0, int kv_blocks = 1000) {
  Topology topology{stages};
  StageId previous = kCoordinator;
  for (int i = 0; i < stages; ++i) {
    topology.stages.push_back(stage(i, {i, i + 1}, kv_blocks));
    topology.edges.push_back({std::exchange(previous, i), static_cast<StageId>(i), 1, latency_s});
  }
  topology.edges.push_back({previous, kCoordinator, 1, latency_s});
  return topology;
}

// Two stages that each hold the whole model.
Topology replicas(double first_flow, double second_flow) {
  return {1,
          {stage(0, {0, 1}), stage(1, {0, 1})},
          {{kCoordinator, 0, first_flow},
           {0, kCoordinator, first_flow},
           {kCoordinator, 1, second_flow},
           {1, kCoordinator, second_flow}}};
}

std::vector<Token> counting(int length, Token from = 1) {
  std::vector<Token> tokens(length);
  std::iota(tokens.begin(), tokens.end(), from);
  return tokens;
}

// Answers batches in the order sent, as a model that counts upwards and wraps after `period`.
class Driver {
 public:
  explicit Driver(Topology topology, Options options = {}) : scheduler(options) {
    apply(SetTopology{std::move(topology)});
  }

  void apply(Event event) { take(scheduler.step(std::move(event))); }
  void dispatch() { take(scheduler.dispatch()); }

  void answer_one() {
    const Dispatch batch = std::move(in_flight.front());
    in_flight.pop_front();
    for (Pass pass : batch.passes) {
      PassDone done{pass.sequence, pass.position};
      for (int row = pass.count - pass.drafts - 1; pass.samples; ++row) {
        done.tokens.push_back(pass.tokens[row] % period + 1);
        if (row + 1 == pass.count || done.tokens.back() != pass.tokens[row + 1]) break;
      }
      done.continues = pass.run_ahead-- > 0;
      ++pass.position;
      pass.tokens = done.tokens;
      if (done.continues) in_flight.push_back({batch.stage, {pass}});
      apply(std::move(done));
    }
    ++trips;
    dispatch();
  }

  void run() {
    for (dispatch(); !in_flight.empty();) answer_one();
    scheduler.audit();
  }

  // The first stage of a request served alone.
  StageId serve(RequestId id, std::vector<Token> prompt, int max_tokens = 2) {
    apply(Submit{id, std::move(prompt), 0, max_tokens});
    run();
    return finished.at(id).route->front().stage;
  }

  Scheduler scheduler;
  Token period = 1'000'000;
  int trips = 0;
  std::deque<Dispatch> in_flight;
  std::deque<Draft> orders;
  std::map<RequestId, std::vector<Token>> replies;
  std::map<RequestId, Finish> finished;

 private:
  void take(std::vector<Action> actions) {
    for (Action& action : actions) {
      std::visit(Overloaded{[&](Dispatch& batch) { in_flight.push_back(std::move(batch)); },
                            [&](Emit& emit) { replies[emit.request].push_back(emit.token); },
                            [&](Finish& finish) { finished[finish.request] = finish; },
                            [&](Draft& draft) { orders.push_back(std::move(draft)); }, [](auto&) {}},
                 action);
    }
  }
};

TEST(Scheduler, ARetryGoesOnFromAnInterruptedPromptOfAModelThatNeedsSnapshots) {
  Topology topology = chain(2);
  topology.needs_snapshots = true;
  Driver driver(topology);
  driver.apply(Submit{1, counting(7000), 0, 2});
  driver.dispatch();
  driver.answer_one();
  ASSERT_FALSE(driver.in_flight.empty());
  const auto sent = static_cast<int>(driver.scheduler.counters().prompt_tokens);
  ASSERT_LT(sent, 7000);

  driver.apply(Cancel{1});
  driver.serve(2, counting(7000));
  EXPECT_EQ(driver.finished.at(2).cached_tokens, sent);
  EXPECT_EQ(driver.scheduler.counters().prompt_tokens, 7000);
}

// Brings `streams` long requests to the point where all of them decode.
void start_streams(Driver& driver, int streams) {
  for (int i = 0; i < streams; ++i) driver.apply(Submit{static_cast<RequestId>(i), counting(8), 0, 10'000});
  driver.dispatch();
  for (int i = 0; i < 100 || std::ssize(driver.replies) < streams; ++i) driver.answer_one();
}

Submit claimed(RequestId id, Claim claim, int prompt_tokens = 100, int max_tokens = 200) {
  return {.request = id,
          .prompt = counting(prompt_tokens, 1000 * static_cast<Token>(id)),
          .max_tokens = max_tokens,
          .claim = claim};
}

// The tokens that other requests have computed, from a request's arrival to its first token.
int work_before_first_token(Driver& driver, const Submit& submit) {
  const std::size_t in_flight = driver.in_flight.size();
  driver.apply(submit);
  driver.dispatch();
  int tokens = 0;
  for (std::size_t i = 0; !driver.replies.contains(submit.request); ++i) {
    for (const Pass& pass : driver.in_flight.front().passes)
      tokens += i >= in_flight && pass.request != submit.request ? pass.count : 0;
    driver.answer_one();
  }
  return tokens;
}

TEST(Turns, AFloodAndBatchWorkGiveUpComputeAndKvForAnotherPrompt) {
  for (const Claim crowd : {Claim{.user = 1}, Claim{.is_batch = true}, Claim{.priority = 1}}) {
    Driver driver(chain(1, 0, 100), {.max_run_ahead = 0});
    for (RequestId id = 1; id <= 48; ++id) driver.apply(claimed(id, crowd));
    driver.dispatch();
    for (int i = 0; i < 50; ++i) driver.answer_one();
    ASSERT_GT(driver.scheduler.counters().waiting, 20);
    EXPECT_LE(work_before_first_token(driver, claimed(99, {}, 400)), 16);
    driver.run();
    EXPECT_EQ(driver.finished.size(), 49);
    for (const auto& [id, reply] : driver.replies) EXPECT_EQ(reply.size(), 200) << id;
  }
}

TEST(Turns, TwoBusyUsersGetEqualShares) {
  Driver driver(chain(1, 0, 100));
  for (RequestId id = 1; id <= 60; ++id) driver.apply(claimed(id, {.user = id > 30 ? 1U : 0U}));
  driver.dispatch();
  while (driver.finished.size() < 30) driver.answer_one();
  EXPECT_NEAR(std::ranges::count_if(driver.finished, [](const auto& entry) { return entry.first > 30; }), 15,
              3);
}

TEST(Turns, BatchWorkFillsOnlyWhatAStreamLeaves) {
  // Each token adds a fiftieth to a batch's time, or else half.
  for (const auto& [token_s, least, most] : {std::tuple(2e-4, 3, 7), {1e-2, 0, 0}}) {
    Topology topology = chain(1);
    topology.stages[0].seconds = [token_s](const Load& load) { return 0.01 + token_s * load.tokens(); };
    Driver driver(topology, {.max_drafts = 0, .max_run_ahead = 0});
    for (RequestId id = 1; id <= 32; ++id) driver.apply(claimed(id, {.is_batch = true}, 8, 300));
    driver.dispatch();
    for (int i = 0; i < 50; ++i) driver.answer_one();
    EXPECT_EQ(driver.in_flight.front().passes.size(), 32);
    work_before_first_token(driver, claimed(99, {}));
    for (int i = 0; i < 50; ++i) {
      EXPECT_THAT(std::ssize(driver.in_flight.front().passes) - 1,
                  testing::AllOf(testing::Ge(least), testing::Le(most)));
      driver.answer_one();
    }
  }
}

TEST(Turns, BatchWorkGetsMoreOnlyWhilePromptsOftenHoldUpTheStreamAnyway) {
  // A lone stream's pass takes 11 ms, and each further token 1 ms.
  for (const auto& [stretch, least, most] : {std::tuple(2.5, 6, 16), {1.5, 4, 5}, {1.0, 0, 0}}) {
    Topology topology = chain(1, 0, 100'000);
    topology.stages[0].seconds = [](const Load& load) { return 0.01 + 1e-3 * load.tokens(); };
    Driver driver(topology, {.max_drafts = 0, .max_run_ahead = 0, .max_batch_stretch = stretch});
    const auto batch_work_after = [&](int batches) {
      for (int i = 0; i < batches; ++i) driver.answer_one();
      return std::ssize(driver.in_flight.front().passes) - 1;
    };
    for (RequestId id = 1; id <= 32; ++id) driver.apply(claimed(id, {.is_batch = true}, 8, 3000));
    driver.dispatch();
    batch_work_after(50);
    work_before_first_token(driver, claimed(99, {}, 8, 3000));
    EXPECT_LE(batch_work_after(20), 1);
    for (RequestId id = 100; id < 105; ++id) work_before_first_token(driver, claimed(id, {}, 64, 1));
    EXPECT_THAT(batch_work_after(5), testing::AllOf(testing::Ge(least), testing::Le(most)));
    EXPECT_LE(batch_work_after(1500), 1);
  }
}

TEST(Routing, FollowsTheFlowAndThenTheMeasuredSpeed) {
  Driver driver(replicas(3, 1));
  RequestId id = 0;
  const auto of_forty_on_second = [&] {
    int count = 0;
    for (int i = 0; i < 40; ++i) count += static_cast<int>(driver.serve(++id, counting(4)));
    return count;
  };
  EXPECT_EQ(of_forty_on_second(), 10);
  driver.apply(StageSpeed{0, 1.0 / 9});
  EXPECT_NEAR(of_forty_on_second(), 30, 1);
}

TEST(Routing, TakesASpareOnlyForWhatTheFlowCannotHold) {
  Topology topology = replicas(1, 0);
  topology.stages[0].kv_blocks = 2;
  Driver driver(topology);
  EXPECT_EQ(driver.scheduler.longest_context(), 1000 * kKvBlockTokens);
  EXPECT_EQ(driver.serve(1, counting(4)), 0U);
  EXPECT_EQ(driver.serve(2, counting(100)), 1U);
}

TEST(Routing, ARequestThatFitsNowhereWaitsAndHoldsUpNoOther) {
  Driver driver(chain(2, 0, 2));
  driver.apply(Submit{1, counting(100), 0, 2});
  driver.serve(2, counting(4));
  EXPECT_EQ(driver.scheduler.counters().waiting, 1);
  driver.apply(SetTopology{chain(2)});
  driver.run();
  EXPECT_THAT(driver.replies[1], ElementsAre(101, 102));
}

TEST(Routing, RefusesAnEdgeThatSkipsALayer) {
  Driver driver(chain(3));
  Topology broken = chain(3);
  broken.edges.push_back({0, 2, 1});
  EXPECT_THROW(driver.apply(SetTopology{broken}), Error);
  EXPECT_EQ(driver.serve(1, counting(4)), 0U);
}

TEST(Draining, SequencesFinishWhereTheyAreIfThereIsNoOtherRoute) {
  Driver driver(chain(2));
  driver.apply(Submit{1, counting(40), 0, 20});
  driver.dispatch();
  Topology draining = chain(2);
  draining.edges.clear();
  driver.apply(SetTopology{draining});
  EXPECT_EQ(driver.scheduler.use(0).sequences, 1);
  driver.run();
  EXPECT_EQ(driver.replies[1], counting(20, 41));
  EXPECT_EQ(driver.scheduler.counters().reroutes, 0U);
  EXPECT_EQ(driver.scheduler.use(0).sequences, 0);
}

TEST(Batches, AreAboutOneAStageAndMoreOnSlowLinks) {
  Driver near(chain(4));
  start_streams(near, 48);
  EXPECT_THAT(near.in_flight.size(), ::testing::AnyOf(3, 4));
  for (const Dispatch& batch : near.in_flight)
    EXPECT_NEAR(batch.passes.size(), 48.0 / near.in_flight.size(), 3);

  Driver far(chain(4, 0.01));
  start_streams(far, 48);
  EXPECT_GE(far.in_flight.size(), 6U);
}

TEST(Batches, CarryALongPromptInChunksBesideTheDecodes) {
  Driver driver(chain(2));
  start_streams(driver, 8);
  driver.apply(Submit{100, counting(2000), 0, 1});
  while (!driver.finished.contains(100)) {
    driver.answer_one();
    // A batch of four decodes takes 10.8 ms, and each token 0.2 ms more.
    EXPECT_LE(driver.in_flight.back().passes.front().batch_tokens, 70);
    EXPECT_GE(driver.in_flight.back().passes.size(), 2U);
  }
}

TEST(Batches, LetAShortPromptOvertakeOneThatHasSecondsToGo) {
  Driver driver(chain(2));
  driver.apply(Submit{1, counting(15'000), 0, 1});
  driver.dispatch();
  driver.apply(Submit{2, counting(20, 50'000), 0, 1});
  while (driver.finished.empty()) driver.answer_one();
  EXPECT_TRUE(driver.finished.contains(2));
  EXPECT_LT(driver.trips, 6);
}

TEST(PrefixCache, SendsEachChatBackToItsHistory) {
  Driver driver(replicas(1, 1));
  const StageId first = driver.serve(1, counting(900), 30);
  const StageId second = driver.serve(2, counting(900, 5000), 30);
  ASSERT_NE(first, second);
  const auto computed = driver.scheduler.counters().prompt_tokens;
  EXPECT_EQ(driver.serve(3, counting(950, 5000)), second);
  EXPECT_EQ(driver.serve(4, counting(950)), first);
  EXPECT_EQ(driver.finished[4].cached_tokens, 928);
  EXPECT_EQ(driver.scheduler.counters().prompt_tokens - computed, 2U * (950 - 928));
}

TEST(PrefixCache, IsNotSharedBetweenGroups) {
  Driver driver(chain(2));
  RequestId id = 0;
  const auto cached = [&](std::optional<std::string> group) {
    driver.apply(Submit{.request = ++id, .prompt = counting(100), .cache_group = std::move(group)});
    driver.run();
    return driver.finished[id].cached_tokens;
  };
  EXPECT_THAT(
      (std::vector{cached("a"), cached("b"), cached(std::nullopt), cached(std::nullopt), cached("a")}),
      ElementsAre(0, 0, 0, 0, 96));
}

TEST(PrefixCache, AChatThatFillsMostOfTheMemoryKeepsItsHistory) {
  Driver driver(chain(2, 0, 100));
  driver.serve(1, counting(70 * kKvBlockTokens));
  driver.serve(2, counting(80 * kKvBlockTokens));
  EXPECT_EQ(driver.finished[2].cached_tokens, 70 * kKvBlockTokens);
  EXPECT_THAT(driver.replies[2], ElementsAre(80 * kKvBlockTokens + 1, 80 * kKvBlockTokens + 2));
}

TEST(PrefixCache, ASharedBeginningDoesNotPutEveryoneOnOneRoute) {
  Driver driver(replicas(1, 1));
  driver.serve(100, counting(200));
  for (RequestId id = 0; id < 40; ++id) {
    driver.apply(Submit{id, counting(200), 0, 5000});
    driver.dispatch();
    driver.answer_one();
  }
  EXPECT_GE(std::min(driver.scheduler.use(0).running, driver.scheduler.use(1).running), 10);
}

TEST(Drafts, SaveTripsWhenTheReplyRepeatsAndAreNotSentOtherwise) {
  Driver repeating(chain(2, 0.01));
  repeating.period = 100;
  repeating.serve(1, counting(100), 100);
  EXPECT_EQ(repeating.replies[1], counting(100));
  EXPECT_LT(repeating.trips, 25);

  Driver novel(chain(2, 0.01));
  novel.serve(1, counting(100), 100);
  EXPECT_EQ(novel.scheduler.counters().drafted_tokens, 0U);
}

// Answers every order with guesses that are off by `error`.
void serve_with_drafter(Driver& driver, int error, int tokens, std::size_t& most_in_flight) {
  driver.apply(Submit{1, counting(8), 0, tokens});
  for (driver.dispatch(); !driver.finished.contains(1);) {
    for (; !driver.orders.empty(); driver.orders.pop_front()) {
      const Draft& order = driver.orders.front();
      Drafted drafted{order.request, order.order, {}, 1e-3};
      Token last = order.guessed.empty() ? driver.scheduler.tokens(1).back() : order.guessed.back();
      for (int i = 0; i < order.count; ++i) drafted.guesses.push_back({last += 1 + error, 0.9F});
      driver.apply(std::move(drafted));
      driver.dispatch();
    }
    most_in_flight = std::max(most_in_flight, driver.in_flight.size());
    driver.answer_one();
    if (error != 0)
      std::erase_if(driver.in_flight, [](const Dispatch& batch) { return batch.passes[0].guessed; });
  }
  EXPECT_EQ(driver.replies[1], counting(tokens, 9));
}

TEST(Drafts, FillEveryStageWhileTheyAreRightAndStopWhileTheyAreWrong) {
  std::size_t most_in_flight = 0;
  Driver right(chain(4), {.drafter = Drafter::kModel});
  serve_with_drafter(right, 0, 200, most_in_flight);
  EXPECT_EQ(most_in_flight, 4U);
  EXPECT_LT(right.trips, 80);

  Driver wrong(chain(4), {.drafter = Drafter::kModel});
  serve_with_drafter(wrong, 1, 2000, most_in_flight);
  EXPECT_LT(wrong.scheduler.counters().guessed_tokens, 400U);
  EXPECT_GT(wrong.scheduler.counters().guessed_tokens, 100U);  // It is given another chance now and then.
}

TEST(Drafts, AreNotOrderedUnderLoad) {
  Driver driver(chain(2, 0.01), {.drafter = Drafter::kModel});
  start_streams(driver, 16);
  EXPECT_TRUE(driver.orders.empty());
}

TEST(RunAhead, IsUsedOnlyWhereItShortensTheLoop) {
  const auto steps = [](double return_s) {
    Topology topology = chain(2, 0.01);
    topology.returns.push_back({1, 0, 0, return_s});
    Driver driver(topology);
    driver.serve(1, counting(4), 100);
    return driver.scheduler.counters().run_ahead_steps;
  };
  EXPECT_GT(steps(0.01), 80U);
  EXPECT_EQ(steps(0.03), 0U);
}

TEST(StageQueue, JoinsPiecesButKeepsWholeBatchesApartAndWithinLimits) {
  StageQueue<int> queue({.tokens = 40});
  int item = 0;
  const auto push = [&](int count, int batch_tokens, bool starts_piece = true) {
    queue.push(Pass{.batch_tokens = batch_tokens, .count = count}, starts_piece, ++item);
  };
  push(10, 10);
  push(10, 10);
  EXPECT_THAT(queue.pop(), ElementsAre(1));
  EXPECT_THAT(queue.pop(), ElementsAre(2));
  push(10, 30);
  push(20, 30);
  EXPECT_THAT(queue.pop(), ElementsAre(3, 4));
  push(30, 60);
  push(30, 60, false);
  EXPECT_THAT(queue.pop(), ElementsAre(5));
  EXPECT_THAT(queue.pop(), ElementsAre(6));
  EXPECT_TRUE(queue.empty());
}

}  // namespace
}  // namespace millrace::schedule
