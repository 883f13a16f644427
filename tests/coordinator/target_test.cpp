#include "coordinator/target.h"

#include <gmock/gmock.h>

namespace millrace::coordinator {
namespace {

using enum StageState;
using testing::ElementsAre;
using testing::IsEmpty;

// Two workers of 100 bytes each, and two models.
class Reconcile : public testing::Test {
 protected:
  Reconcile() {
    for (const WorkerId id : {1, 2}) {
      Worker& worker = cluster_.workers[id];
      worker.id = id;
      worker.join.memory_bytes = 100;
      worker.models = {{1, {}}, {2, {}}};
    }
    target_ = {{{1, {}}, {2, {}}}, 100};
  }

  Stage& add(StageId id, ModelId model, WorkerId worker, std::uint64_t bytes, StageState state) {
    const StageSpec spec{.id = id, .model = model, .members = {{.worker = worker, .device_bytes = bytes}}};
    return cluster_.stages[id] = {spec, state, {}, state >= kLoading};
  }
  void want(const Stage& stage) { target_.models[stage.model].stages.push_back(stage); }
  [[nodiscard]] std::vector<Action> actions() const { return reconcile(target_, cluster_); }

  Cluster cluster_;
  Target target_;
};

TEST_F(Reconcile, ANewPlanLoadsBesideTheOldOneAndTakesOverWhenItIsWhole) {
  add(1, 1, 1, 60, kServing);
  want(add(2, 1, 1, 30, kLoaded));
  want(add(3, 1, 2, 30, kFetched));
  EXPECT_THAT(actions(), ElementsAre(Action{3, StageEvent::kLoad}));
  cluster_.stages[3].state = kLoaded;
  EXPECT_THAT(actions(), ElementsAre(Action{1, StageEvent::kUnload}, Action{2, StageEvent::kServe},
                                     Action{3, StageEvent::kServe}));
}

TEST_F(Reconcile, TheOldPlanGivesUpItsMemoryOnlyOnceAllWeightsHaveArrived) {
  add(1, 1, 1, 80, kServing);
  want(add(2, 1, 1, 30, kFetched));
  want(add(3, 1, 2, 30, kFetching));
  EXPECT_THAT(actions(), IsEmpty());
  cluster_.stages[3].state = kLoading;
  EXPECT_THAT(actions(), ElementsAre(Action{1, StageEvent::kUnload}));
  cluster_.stages[1].state = kUnloading;
  cluster_.stages[1].awaited = {1};
  EXPECT_THAT(actions(), IsEmpty());
}

TEST_F(Reconcile, AModelWithoutATargetKeepsItsStagesUntilTheirMemoryIsNeeded) {
  add(1, 1, 1, 60, kServing);
  add(2, 1, 2, 60, kServing);
  EXPECT_THAT(actions(), IsEmpty());
  want(add(3, 2, 2, 60, kFetched));
  EXPECT_THAT(actions(), ElementsAre(Action{2, StageEvent::kUnload}));
}

TEST_F(Reconcile, AFetchByAnAbsentMachineDoesNotHoldUpAnotherModel) {
  add(1, 1, 1, 60, kServing);
  want(add(2, 1, 2, 60, kFetching));
  want(add(3, 2, 1, 60, kFetched));
  EXPECT_THAT(actions(), IsEmpty());
  cluster_.workers[2].state = WorkerState::kSilent;
  EXPECT_THAT(actions(), ElementsAre(Action{1, StageEvent::kUnload}));
}

TEST_F(Reconcile, TwoStagesAreNotBothLoadedIntoTheSameFreeMemory) {
  add(1, 1, 1, 40, kServing);
  want(add(2, 1, 1, 50, kFetched));
  want(add(3, 2, 1, 50, kFetched));
  EXPECT_THAT(actions(), ElementsAre(Action{2, StageEvent::kLoad}));
}

TEST_F(Reconcile, AWorkerThatFailedIsAskedAgainOnlyAfterItsDelay) {
  want(add(1, 1, 1, 40, kPlanned));
  cluster_.workers[1].models[1].retry_s = 2;
  EXPECT_THAT(actions(), IsEmpty());
  cluster_.now_s = 2;
  EXPECT_THAT(actions(), ElementsAre(Action{1, StageEvent::kFetch}));
}

}  // namespace
}  // namespace millrace::coordinator
