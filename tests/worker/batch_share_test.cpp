#include "worker/batch_share.h"

#include <gtest/gtest.h>

namespace millrace::worker {
namespace {

constexpr schedule::StageId kStreaming = 0;
constexpr schedule::StageId kOther = 1;

// The share of a minute that a model's batch runs get, beside a stream that is always ready to run.
double share_of_batch_work(schedule::StageId stage) {
  BatchShare share;
  double batch_s = 0;
  for (double now_s = 0; now_s < 60;) {
    share.note_awaited_run(kStreaming, now_s += 0.005, 0);
    if (now_s < share.turn_s(stage)) continue;
    share.note_batch_run(now_s, now_s + 0.07);
    now_s += 0.07;
    batch_s += 0.07;
  }
  return batch_s / 60;
}

TEST(BatchShare, LeavesAnotherModelsStreamMostOfTheTime) {
  EXPECT_NEAR(share_of_batch_work(kOther), 0.107, 0.01);
}

TEST(BatchShare, LeavesAModelsOwnBatchWorkToItsScheduler) { EXPECT_GT(share_of_batch_work(kStreaming), 0.9); }

TEST(BatchShare, EndsARestSoonAfterTheStreamEnds) {
  BatchShare share;
  share.note_batch_run(0, 10);
  EXPECT_EQ(share.turn_s(kOther), 0);
  share.note_awaited_run(kStreaming, 11, 0);
  EXPECT_EQ(share.turn_s(kOther), 11.25);
}

}  // namespace
}  // namespace millrace::worker
