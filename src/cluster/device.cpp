#include "cluster/device.h"

#include <charconv>
#include <cmath>
#include <format>

#include "cluster/names.h"

namespace millrace::cluster {
namespace {

constexpr int kMaxDevicesInMachine = 16;
constexpr double kPcie = 8e9;  // What an all-reduce reaches, not the bus's rating.
constexpr double kNvlink = 200e9;

// Shares of the maker's arithmetic rate. The first two are fitted to Helix's Llama 2 70B profiles: cards held
// to about 70 W (T4, L4) slow their clocks under load, while the A100 and V100 do not. The third is a guess
// between.
constexpr double kPowerLimited = 0.41;
constexpr double kFullPower = 0.77;
constexpr double kUnmeasured = 0.6;

Device device(const char* name, double gigabytes, double gigabytes_per_s, double teraflops, double efficiency,
              double interconnect = kPcie) {
  return {.name = name,
          .memory_bytes = static_cast<std::uint64_t>(gigabytes * 1e9),
          .memory_bytes_per_s = gigabytes_per_s * 1e9,
          .flops = teraflops * 1e12,
          .compute_efficiency = efficiency,
          .interconnect_bytes_per_s = interconnect};
}

std::optional<Device> find_single(const std::string& plain, const std::vector<Device>& added) {
  for (const auto* devices : {&added, &catalogue()}) {
    for (const Device& candidate : *devices) {
      if (plain_name(candidate.name) == plain) return candidate;
    }
  }
  return std::nullopt;
}

}  // namespace

const std::vector<Device>& catalogue() {
  // Apple's memory is that of the smallest configuration; its arithmetic rates follow from cores and clocks.
  static const std::vector<Device> kDevices = {
      device("T4", 16, 320, 65, kPowerLimited),
      device("L4", 24, 300, 121, kPowerLimited),
      device("V100", 16, 900, 125, kFullPower, kNvlink),
      device("V100-32GB", 32, 900, 125, kFullPower, kNvlink),
      device("A10", 24, 600, 125, kUnmeasured),
      device("A100", 40, 1555, 312, kFullPower, kNvlink),
      device("A100-80GB", 80, 2039, 312, kFullPower, kNvlink),
      device("H100", 80, 3350, 989, kUnmeasured, kNvlink),
      device("L40S", 48, 864, 362, kUnmeasured),
      device("RTX 3060", 12, 360, 25.5, kFullPower),
      device("RTX 3090", 24, 936, 71, kFullPower),
      device("RTX 4090", 24, 1008, 165, kFullPower),
      device("M1", 8, 68, 2.6, kUnmeasured),
      device("M1 Pro", 16, 200, 5.2, kUnmeasured),
      device("M1 Max", 32, 400, 10.4, kUnmeasured),
      device("M1 Ultra", 64, 800, 21, kUnmeasured),
      device("M2", 8, 100, 3.6, kUnmeasured),
      device("M2 Pro", 16, 200, 6.8, kUnmeasured),
      device("M2 Max", 32, 400, 13.6, kUnmeasured),
      device("M2 Ultra", 64, 800, 27.2, kUnmeasured),
      device("M3", 8, 100, 3.5, kUnmeasured),
      device("M3 Pro", 18, 150, 6.4, kUnmeasured),
      device("M3 Max", 48, 400, 14.2, kUnmeasured),
      device("M3 Ultra", 96, 819, 28, kUnmeasured),
      device("M4", 16, 120, 4.3, kUnmeasured),
      device("M4 Pro", 24, 273, 8.6, kUnmeasured),
      device("M4 Max", 48, 546, 17, kUnmeasured),
  };
  return kDevices;
}

std::optional<Device> find_device(std::string_view name, const std::vector<Device>& added) {
  const std::string plain = plain_name(name);
  if (auto single = find_single(plain, added)) return single;
  const std::size_t times = plain.rfind('x');
  if (times == std::string::npos) return std::nullopt;
  int count = 0;
  const char* end = plain.data() + plain.size();
  if (std::from_chars(plain.data() + times + 1, end, count).ptr != end) return std::nullopt;
  auto several = find_single(plain.substr(0, times), added);
  if (!several || count < 1 || count > kMaxDevicesInMachine) return std::nullopt;
  several->name = std::format("{}x{}", several->name, count);
  several->count = count;
  return several;
}

Profile roofline(const Device& device, const Footprint& footprint) {
  const Arithmetic& model = footprint.arithmetic;
  const double bytes_per_s = device.count * device.memory_bytes_per_s * device.memory_efficiency;
  const double flops = device.count * device.flops * device.compute_efficiency;
  // Reading weights and multiplying overlap, but not perfectly: the roofline's corner is rounded.
  const auto product_s = [&](double bytes, double operations) {
    return std::hypot(bytes / bytes_per_s, operations / flops);
  };
  const auto layer_s = [&](double tokens) {
    const double exchange_s =
        2.0 * (device.count - 1) * tokens * footprint.activation_bytes() / device.interconnect_bytes_per_s;
    return product_s(model.dense_bytes + model.expert_bytes * model.read_share(tokens),
                     2 * model.parameters * tokens) +
           exchange_s;
  };
  std::vector<Curve::Point> decode;
  std::vector<Curve::Point> head;
  for (int tokens = 1; tokens <= 1024; tokens *= 2) {
    decode.push_back({1.0 * tokens, layer_s(tokens) + tokens * model.state_bytes / bytes_per_s});
    head.push_back({1.0 * tokens, product_s(model.head_bytes, 2 * model.head_parameters * tokens)});
  }
  std::vector<Curve::Point> prompt;
  for (int tokens = 1; tokens <= 131072; tokens *= 2) {
    prompt.push_back({1.0 * tokens, layer_s(tokens) + 2.0 * tokens * tokens * model.attention_width / flops});
  }
  return {.model = footprint.name,
          .device = device.name,
          .decode = Curve(std::move(decode)),
          .prompt = Curve(std::move(prompt)),
          .context_s_per_token = product_s(model.kv_bytes, 4.0 * model.attention_width),
          .prompt_context_s = 4.0 * model.attention_width / flops,
          .head = Curve(std::move(head)),
          .copy_s_per_byte = 2 / kPcie};
}

}  // namespace millrace::cluster
