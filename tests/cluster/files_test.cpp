#include "cluster/files.h"

#include <gmock/gmock.h>
#include <unistd.h>

#include "base/error.h"

namespace millrace::cluster {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

Profile measured() {
  return {.model = "tiny",
          .device = "cpu \"0\"",
          .decode = Curve({{1, 1.25e-4}, {8, 3e-4}}),
          .prompt = Curve({{16, 5e-4}, {256, 7e-3}}),
          .context_s_per_token = 1e-8,
          .prompt_context_s = 3e-9,
          .embedding = Curve({{1, 1e-6}}),
          .head = Curve({{1, 2e-3}}),
          .batch_overhead_s = 5e-5,
          .limits = {{100000, 2, 64}},
          .jitter = 0.125};
}

class ClusterFiles : public testing::Test {
 protected:
  void TearDown() override { fs::remove_all(folder_); }

  Cluster read(std::string_view text) {
    write_file(folder_ / "cluster.toml", text);
    return read_cluster(folder_ / "cluster.toml");
  }

  const fs::path folder_ = fs::temp_directory_path() / ("cluster_test." + std::to_string(getpid()));
};

TEST(Curve, InterpolatesFromZeroAndExtendsInProportion) {
  const Curve curve({{10, 3}, {0, 0}, {2, 1}});
  EXPECT_DOUBLE_EQ(curve.at(1), 0.5);
  EXPECT_DOUBLE_EQ(curve.at(6), 2);
  EXPECT_DOUBLE_EQ(curve.at(20), 6);
  const Curve level = Curve({{2, 2}, {4, 1}, {6, 3}}).monotone();
  EXPECT_DOUBLE_EQ(level.at(1), 2);
  EXPECT_DOUBLE_EQ(level.at(4), 2);
}

TEST(Catalogue, FindsDevicesHoweverTheyAreSpelt) {
  EXPECT_EQ(find_device("rtx-4090")->name, "RTX 4090");
  EXPECT_EQ(find_device("m2 max")->count, 1);
  EXPECT_EQ(find_device("T4x4")->count, 4);
  EXPECT_FALSE(find_device("T4x0"));
  EXPECT_FALSE(find_device("T4x"));
}

TEST(Catalogue, ADecodePassTakesAsLongAsReadingTheWeights) {
  const Device device{.memory_bytes_per_s = 1e9, .flops = 1e15, .memory_efficiency = 1};
  Footprint model;
  model.arithmetic = {.expert_bytes = 1e6, .parameters = 1e6, .kv_bytes = 1000};
  EXPECT_NEAR(roofline(device, model).decode.at(1), 1e-3, 1e-6);
  EXPECT_NEAR(roofline(device, model).context_s_per_token, 1e-6, 1e-9);
  model.arithmetic.active_share = 0.1;
  EXPECT_NEAR(roofline(device, model).decode.at(1), 1e-4, 1e-6);
  EXPECT_NEAR(roofline(device, model).decode.at(128), 1e-3, 1e-5);
}

TEST_F(ClusterFiles, LinksFollowRegionsThenOverridesInOrder) {
  const Cluster cluster = read(R"(
    network = { bandwidth = "8Gbit/s", latency = "1ms" }
    between_regions = { bandwidth = "1MB/s", latency = "50ms" }
    coordinator = { region = "west" }
    machines = [{ device = "T4", count = 2, region = "east" }, { name = "big", device = "A100", region = "west" }]
    links = [{ from = "east", to = "big", bandwidth = "2MB/s" }, { between = ["t4-1", "big"], latency = "9ms" }]
  )");
  EXPECT_EQ(cluster.link(0, 1), (Link{1e9, 1e-3}));
  EXPECT_EQ(cluster.link(kCoordinator, 2), (Link{1e9, 1e-3}));
  EXPECT_EQ(cluster.link(kCoordinator, 0), (Link{1e6, 0.05}));
  EXPECT_EQ(cluster.link(0, 2), (Link{2e6, 0.05}));
  EXPECT_EQ(cluster.link(2, 0), (Link{1e6, 0.05}));
  EXPECT_EQ(cluster.link(1, 2).bytes_per_s, 2e6);
  EXPECT_DOUBLE_EQ(cluster.link(2, 1).latency_s, 9e-3);
}

TEST_F(ClusterFiles, AnExportedClusterReadsBackUnchanged) {
  const auto profile = std::make_shared<Profile>(measured());
  Cluster cluster({{.name = "<b>\"one\"\\\n2",
                    .type = "cpu",
                    .memory_bytes = 123'456'789,
                    .max_layers = 7,
                    .profile = profile},
                   {.name = "Zwei", .memory_bytes = 1000, .price_per_hour = 0.25, .profile = profile},
                   {.name = "zwei", .type = "T4", .region = "far"}},
                  {1.25e9, 3.3e-5});
  cluster.set_link(0, 1, {12345.5, 0.25});
  cluster.set_link(2, kCoordinator, {});
  const Cluster copy = read(cluster_to_toml(cluster));
  ASSERT_EQ(copy.size(), 3);
  for (int from = kCoordinator; from < 3; ++from) {
    EXPECT_EQ(copy.name(from), cluster.name(from));
    for (int to = kCoordinator; to < 3; ++to) EXPECT_EQ(copy.link(from, to), cluster.link(from, to));
  }
  EXPECT_EQ(*copy.machine(0).profile, *profile);
  EXPECT_EQ(copy.machine(0).memory_bytes, 123'456'789);
  EXPECT_EQ(copy.machine(0).max_layers, 7);
  EXPECT_EQ(copy.machine(1).price_per_hour, 0.25);
}

TEST_F(ClusterFiles, AProfileFolderWinsOverTheCatalogue) {
  write_profile(folder_ / "profiles" / "rtx_4090", measured());
  Cluster cluster = read(R"(machines = [{ device = "RTX 4090" }, { device = "T4x2" }])");
  Footprint model;
  model.arithmetic = {.dense_bytes = 1000, .parameters = 500};
  attach_profiles(cluster, model, folder_ / "profiles");
  EXPECT_EQ(*cluster.machine(0).profile, measured());
  EXPECT_EQ(cluster.machine(1).profile->device, "T4x2");
  EXPECT_NEAR(cluster.machine(1).memory_bytes, 32e9 * kUsableMemoryShare, 1);
}

TEST_F(ClusterFiles, AWrongProfileIsRefusedWithItsCause) {
  const std::pair<const char*, const char*> cases[] = {
      {R"([])", "version"},
      {R"({"version": 2})", "version"},
      {R"({"version": 1, "prompt": [[1, 1]]})", "decode: needs rows"},
      {R"({"version": 1, "decode": [[1, -1]], "prompt": [[1, 1]]})", "decode: -1 is not between"},
      {R"({"version": 1, "decode": [[1]], "prompt": [[1, 1]]})", "rows of 2 numbers"},
      {R"({"version": 1, "decode": [[1, "1"]], "prompt": [[1, 1]]})", "expected a number"},
      {R"({"version": 1, "decode": [[1, 1]], "prompt": [[1, 1]], "jitter": 15})",
       "jitter: 15 is not between 0 and 1"},
      {R"({"version": 1, "decode": [[1, 1]], "promt": [[1, 1]]})", "did you mean \"prompt\""}};
  for (const auto& [text, cause] : cases) {
    write_file(folder_ / kProfileFile, text);
    EXPECT_THAT([&] { read_profile(folder_); }, ThrowsMessage<InputError>(HasSubstr(cause))) << text;
  }
}

}  // namespace
}  // namespace millrace::cluster
