#include "coordinator/profiles.h"

#include <gtest/gtest.h>

namespace millrace::coordinator {
namespace {

cluster::Profile taking(double seconds) {
  const cluster::Curve curve({{1, seconds}, {64, 64 * seconds}});
  return {.decode = curve, .prompt = curve};
}

double refined_s(const std::vector<Timing>& all, int index) {
  return refined_profile(all[index], all)->decode.at(1);
}

TEST(Profiles, RealWorkCorrectsASlowWorkersOwnTiming) {
  const cluster::Profile fast = taking(1);
  const cluster::Profile slow = taking(2.4);
  const std::vector<Timing> all = {{&fast, 1, "cpu"}, {&slow, 0.8, "cpu"}};
  EXPECT_NEAR(refined_s(all, 0), 1, 1e-9);
  EXPECT_NEAR(refined_s(all, 1), 3, 1e-9);
}

TEST(Profiles, WorkersOfOneKindAndAboutOneSpeedShareTheirMean) {
  const cluster::Profile profile = taking(1);
  const std::vector<Timing> all = {
      {&profile, 1, "cpu"}, {&profile, 0.8, "cpu"}, {&profile, 0.8, "gpu"}, {&profile, 0.8, ""}};
  EXPECT_NEAR(refined_s(all, 0), 1.125, 1e-9);
  EXPECT_NEAR(refined_s(all, 1), 1.125, 1e-9);
  EXPECT_NEAR(refined_s(all, 2), 1.25, 1e-9);
  EXPECT_NEAR(refined_s(all, 3), 1.25, 1e-9);
}

TEST(Profiles, AWorkerThatSlowsDownDoesNotDragItsTwinAlong) {
  const cluster::Profile profile = taking(1);
  const std::vector<Timing> all = {{&profile, 1, "cpu"}, {&profile, 0.5, "cpu"}};
  EXPECT_NEAR(refined_s(all, 0), 1, 1e-9);
  EXPECT_NEAR(refined_s(all, 1), 2, 1e-9);
}

}  // namespace
}  // namespace millrace::coordinator
