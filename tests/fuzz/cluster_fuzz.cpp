#include "base/error.h"
#include "cluster/files.h"
#include "target.h"

namespace millrace::fuzz {

std::vector<std::string> seeds() {
  return {R"(version = 1
[network]
bandwidth = "10Gbit/s"
latency = "1ms"
[[devices]]
name = "box"
memory = "8GB"
memory_bandwidth = "100GB/s"
tflops = 2.5
[[machines]]
name = "a"
device = "box"
region = "east"
max_layers = 4
[[machines]]
name = "b"
device = "T4"
count = 2
nic = "1Gbit/s"
[[links]]
from = "a"
to = "coordinator"
bandwidth = "100Mbit/s"
latency = "50ms"
)",
          R"([NodeNames]
total_compute_nodes=1
[SourceNode]
connected_nodes=[0]
[SinkNode]
connected_nodes=[0]
[ComputeNode-0]
type=T4
connected_nodes=['source', 'sink']
[Link-source-0]
bandwidth=1000 * mbps
latency=1 * MilliSec
[Link-0-sink]
bandwidth=1 * gbps
latency=1 * MilliSec
)"};
}

void feed(std::string_view bytes) {
  const cluster::Cluster cluster =
      cluster::read_cluster(scratch_file(bytes.starts_with("[N") ? "cluster.ini" : "cluster.toml", bytes));
  MILLRACE_CHECK(!cluster::cluster_to_toml(cluster).empty());
}

}  // namespace millrace::fuzz
