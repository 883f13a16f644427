#include "cluster/device.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <format>

#include "cluster/names.h"

namespace millrace::cluster {
namespace {

constexpr int kMaxDevicesInMachine = 16;
constexpr double kPcie = 8e9;  // What an all-reduce reaches, not the bus's rating.
constexpr double kNvlink = 200e9;

// What one family of devices reaches of its makers' figures.
struct Family {
  double memory_efficiency = 0;
  double compute_efficiency = 0;
  Overheads overheads;
  bool is_gpu = true;
};

// `catalogue_check --fit` fits the next five families to llama.cpp's published results.
constexpr Family kApple{0.92, 0.67, {67e-6, 10e-6, 7.2, 1.1}};
constexpr Family kSpark{0.95, 0.24, {7e-6, 1e-6, 1.8, 1.1}};
constexpr Family kGeForce{0.95, 0.80, {86e-6, 10e-6, 1.9, 2.0}};
constexpr Family kRadeon{0.95, 0.30, {8e-6, 1e-6, 2.7, 1.7}};
constexpr Family kCpu{0.80, 0.58, {30e-6, 10e-6, 2.1, 2.0}, false};
// The efficiencies of kPowerLimited and kFullPower are fitted to Helix's Llama 2 70B profiles: cards held to
// about 70 W (T4, L4) slow their clocks under load, while the A100 and V100 do not. The third family is an
// estimate between those two.
constexpr Family kPowerLimited{0.8, 0.41, kGeForce.overheads};
constexpr Family kFullPower{0.8, 0.77, kGeForce.overheads};
constexpr Family kUnmeasured{0.8, 0.6, kGeForce.overheads};

Device device(const char* name, double gigabytes, double gigabytes_per_s, double teraflops,
              const Family& family, double interconnect = kPcie) {
  return {.name = name,
          .memory_bytes = static_cast<std::uint64_t>(gigabytes * 1e9),
          .memory_bytes_per_s = gigabytes_per_s * 1e9,
          .flops = teraflops * 1e12,
          .memory_efficiency = family.memory_efficiency,
          .compute_efficiency = family.compute_efficiency,
          .interconnect_bytes_per_s = interconnect,
          .overheads = family.overheads,
          .is_gpu = family.is_gpu};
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
  // Apple's memory is that of the smallest configuration, and a CPU's is a usual one. The arithmetic rates of
  // both follow from cores and clocks.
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
      device("RTX 3060", 12, 360, 25.5, kGeForce),
      device("RTX 3070", 8, 448, 40.6, kGeForce),
      device("RTX 3080", 10, 760, 59.5, kGeForce),
      device("RTX 3080 Ti", 12, 912, 68.2, kGeForce),
      device("RTX 3090", 24, 936, 71, kGeForce),
      device("RTX 4060 Ti", 16, 288, 44, kGeForce),
      device("RTX 4070 Ti", 12, 504, 80.2, kGeForce),
      device("RTX 4080", 16, 717, 97.5, kGeForce),
      device("RTX 4090", 24, 1008, 165, kGeForce),
      device("RTX 5060 Ti", 16, 448, 47.4, kGeForce),
      device("RTX 5070 Ti", 16, 896, 87.9, kGeForce),
      device("RTX 5080", 16, 960, 112.6, kGeForce),
      device("RTX 5090", 32, 1792, 209.5, kGeForce),
      device("DGX Spark", 128, 273, 125, kSpark),
      device("Strix Halo", 128, 256, 59, kRadeon),
      device("RX 7900 XTX", 24, 960, 123, kRadeon),
      device("Ryzen 9 7950X", 64, 83, 2.3, kCpu),
      device("Ryzen 9 9950X", 64, 90, 4.4, kCpu),
      device("Core i9-14900K", 64, 90, 1.4, kCpu),
      device("Threadripper 3970X", 128, 102, 3.8, kCpu),
      device("EPYC 7763", 256, 205, 5.0, kCpu),
      device("EPYC 9654", 384, 461, 7.4, kCpu),
      device("M1", 8, 68, 2.6, kApple),
      device("M1 Pro", 16, 200, 5.2, kApple),
      device("M1 Max", 32, 400, 10.4, kApple),
      device("M1 Ultra", 64, 800, 21, kApple),
      device("M2", 8, 100, 3.6, kApple),
      device("M2 Pro", 16, 200, 6.8, kApple),
      device("M2 Max", 32, 400, 13.6, kApple),
      device("M2 Ultra", 64, 800, 27.2, kApple),
      device("M3", 8, 100, 3.5, kApple),
      device("M3 Pro", 18, 150, 6.4, kApple),
      device("M3 Max", 48, 400, 14.2, kApple),
      device("M3 Ultra", 96, 819, 28, kApple),
      device("M4", 16, 120, 4.3, kApple),
      device("M4 Pro", 24, 273, 8.6, kApple),
      device("M4 Max", 48, 546, 17, kApple),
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
  // Where a machine's GPUs cannot share a layer, each holds some of the layers, and one GPU works at a time.
  const int count = footprint.spans_gpus ? device.count : 1;
  const double bytes_per_s = count * device.memory_bytes_per_s * device.memory_efficiency;
  const double flops = count * device.flops * device.compute_efficiency;
  // Reading weights and multiplying overlap, but not perfectly: the roofline's corner is rounded.
  const auto product_s = [&](double bytes, double operations) {
    return std::hypot(bytes / bytes_per_s, operations / flops);
  };
  const Overheads& lost = device.overheads;
  const bool has_experts = model.expert_bytes > 0;
  const auto layer_s = [&](double tokens) {
    const double exchange_s =
        2.0 * (count - 1) * tokens * footprint.activation_bytes() / device.interconnect_bytes_per_s;
    const double multiplied = std::max(tokens * (has_experts ? lost.expert_slowness : 1), lost.least_tokens);
    return product_s(model.dense_bytes + model.expert_bytes * model.read_share(tokens),
                     2 * model.parameters * multiplied) +
           exchange_s + lost.layer_s + model.active_experts * lost.routing_s;
  };
  std::vector<Curve::Point> decode;
  std::vector<Curve::Point> head;
  for (int tokens = 1; tokens <= 1024; tokens *= 2) {
    decode.push_back({1.0 * tokens, layer_s(tokens) + tokens * model.state_bytes / bytes_per_s});
    head.push_back(
        {1.0 * tokens, product_s(model.head_bytes,
                                 2 * model.head_parameters * std::max<double>(tokens, lost.least_tokens))});
  }
  std::vector<Curve::Point> prompt;
  for (int tokens = 1; tokens <= 131072; tokens *= 2) {
    prompt.push_back({1.0 * tokens, layer_s(tokens) + 2.0 * tokens * tokens * model.attention_width / flops});
  }
  return {.model = footprint.typed_name(),
          .device = device.name,
          .decode = Curve(std::move(decode)),
          .prompt = Curve(std::move(prompt)),
          .context_s_per_token = product_s(model.kv_bytes, 4.0 * model.attention_width),
          .prompt_context_s = 4.0 * model.attention_width / flops,
          .head = Curve(std::move(head)),
          .copy_s_per_byte = 2 / kPcie};
}

}  // namespace millrace::cluster
