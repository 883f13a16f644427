#include "base/system_files.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <format>
#include <map>

#include "base/files.h"

namespace millrace {
namespace {

// A machine of 16 GB, half of which is available.
class Machine : public testing::Test {
 protected:
  void TearDown() override { fs::remove_all(root_); }
  ControlGroups with(std::string_view memberships, const std::map<std::string, std::string>& files) {
    write_file(root_ / "proc/meminfo", "MemTotal: 15625000 kB\nMemAvailable: 7812500 kB\n");
    write_file(root_ / "proc/self/cgroup", memberships);
    for (const auto& [name, text] : files) write_file(root_ / "sys/fs/cgroup" / name, text);
    return ControlGroups(root_);
  }

  fs::path root_ = fs::temp_directory_path() / std::format("millrace-groups-{}", getpid());
};

TEST_F(Machine, HasItsOwnMemoryWhereNoGroupHasALimit) {
  const ControlGroups groups =
      with("0::/job\n", {{"job/memory.max", "max\n"}, {"job/cpu.max", "max 100000\n"}});
  EXPECT_EQ(groups.memory().total_bytes, 16e9);
  EXPECT_EQ(groups.memory().free_bytes(), 8e9);
  EXPECT_EQ(groups.cpu_quota(), std::nullopt);
}

TEST_F(Machine, FindsTheLimitsOfVersion2AboveItsOwnGroup) {
  const ControlGroups groups =
      with("0::/slurm/job:7/step\n", {{"slurm/cpu.max", "800000 100000\n"},
                                      {"slurm/job:7/cpu.max", "250000 100000\n"},
                                      {"slurm/job:7/memory.max", "4000\n"},
                                      {"slurm/job:7/memory.current", "3000\n"},
                                      {"slurm/job:7/memory.stat", "inactive_file 1500\nactive_file 500\n"},
                                      {"slurm/job:7/step/memory.max", "max\n"}});
  EXPECT_EQ(groups.memory().total_bytes, 4000);
  EXPECT_EQ(groups.memory().free_bytes(), 3000);
  EXPECT_EQ(groups.cpu_quota(), 2.5);
}

TEST_F(Machine, FindsTheLimitsOfVersion1) {
  const ControlGroups groups = with("5:memory:/job/step\n4:cpu,cpuacct:/job\n3:cpuset:/other\n0::/\n",
                                    {{"memory/memory.limit_in_bytes", "9223372036854771712\n"},
                                     {"memory/job/memory.limit_in_bytes", "4000\n"},
                                     {"memory/job/memory.usage_in_bytes", "3000\n"},
                                     {"memory/job/memory.stat", "inactive_file 1\ntotal_inactive_file 500\n"},
                                     {"cpu/cpu.cfs_quota_us", "-1\n"},
                                     {"cpu/cpu.cfs_period_us", "100000\n"},
                                     {"cpu/job/cpu.cfs_quota_us", "400000\n"},
                                     {"cpu/job/cpu.cfs_period_us", "100000\n"}});
  EXPECT_EQ(groups.memory().free_bytes(), 1500);
  EXPECT_EQ(groups.cpu_quota(), 4);
}

TEST_F(Machine, FindsAContainersLimitWhereItsOwnGroupIsMountedAsTheRoot) {
  EXPECT_EQ(with("5:memory:/docker/abc\n", {{"memory/memory.limit_in_bytes", "4000\n"}}).memory().total_bytes,
            4000);
}

}  // namespace
}  // namespace millrace
