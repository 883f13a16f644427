#include "tune/shopping.h"

#include <nlohmann/json.hpp>

#include "base/csv.h"
#include "base/error.h"
#include "base/text.h"
#include "cluster/files.h"
#include "tune/tune.h"

namespace millrace::tune {
namespace {

constexpr cluster::Link kLan{125e6, 0.25e-3};
constexpr double kOfferSearchS = 0.1;

// 0 if the machines cannot hold the model.
double stream_speed(plan::Problem& problem, const cluster::Device& device, int count) {
  std::vector<cluster::Machine> machines;
  machines.reserve(count);
  for (int i = 0; i < count; ++i) machines.push_back({.name = std::to_string(i), .type = device.name});
  problem.cluster = cluster::Cluster(std::move(machines), kLan);
  cluster::attach_profiles(problem.cluster, problem.model, {});
  const plan::Outcome outcome =
      best_plan(problem, {.search = {.objective = plan::Objective::kLatency, .time_limit_s = kOfferSearchS},
                          .simulates = false});
  const auto* plan = std::get_if<plan::Plan>(&outcome);
  return plan != nullptr && plan->predicted ? plan->predicted->single_stream_tokens_per_s : 0;
}

}  // namespace

Prices read_prices(const fs::path& path) {
  Csv csv(path);
  if (!csv.find_header({"price"}))
    throw InputError("{}: there is no header row with device and price", path.string());
  const std::size_t name = csv.column({"device"});
  const std::size_t price = csv.column({"price"});
  Prices prices;
  for (const Csv::Row& row : csv.rows()) {
    const std::optional<cluster::Device> device = cluster::find_device(csv.text(row, name));
    if (!device || device->count > 1)
      throw InputError("{}: '{}' is not one device of the catalogue; see `millrace plan --list-devices`",
                       csv.place(row), printable(csv.text(row, name)));
    if (csv.number(row, price) < 0) throw InputError("{}: the price is below 0", csv.place(row));
    if (!prices.emplace(device->name, csv.number(row, price)).second)
      throw InputError("{}: {} has a price already", csv.place(row), device->name);
  }
  if (prices.empty()) throw InputError("{}: there are no prices under the header", path.string());
  return prices;
}

std::vector<Offer> find_offers(plan::Problem problem, double tokens_per_s, const Prices& prices) {
  std::vector<Offer> offers;
  for (const cluster::Device& device : cluster::catalogue()) {
    for (int count = 1; count <= kMostOfferedDevices; ++count) {
      const double speed = stream_speed(problem, device, count);
      if (speed < tokens_per_s) continue;
      offers.push_back({device.name, count, speed});
      if (prices.contains(device.name)) offers.back().price = count * prices.at(device.name);
      break;
    }
  }
  std::ranges::stable_sort(offers, {}, [](const Offer& offer) {
    return std::tuple(offer.price.value_or(INFINITY), offer.count, -offer.tokens_per_s);
  });
  return offers;
}

Json offers_to_json(const std::vector<Offer>& offers) {
  Json list = Json::array();
  for (const Offer& offer : offers) {
    list.push_back({{"device", offer.device},
                    {"count", offer.count},
                    {"single_stream_tokens_per_s", offer.tokens_per_s},
                    {"price", offer.price ? Json(*offer.price) : Json()}});
  }
  return {{"offers", list}};
}

std::string offers_to_text(const plan::Problem& problem, double tokens_per_s,
                           const std::vector<Offer>& offers) {
  const std::string task = std::format("{} at {} tokens/s, {:.0f} tokens deep, with room for {}",
                                       printable(problem.model.typed_name()), tokens_per_s,
                                       problem.workload.resident(), problem.context_tokens);
  if (offers.empty())
    return std::format("No {} devices of one type would run {}.\n", kMostOfferedDevices, task);
  std::string text = std::format("These would run {}.\n\n{:<18} {:>5} {:>9} {:>10}\n", task, "DEVICE",
                                 "COUNT", "TOKENS/S", "PRICE");
  for (const Offer& offer : offers) {
    text += std::format("{:<18} {:>5} {:>9.1f} {:>10}\n", offer.device, offer.count, offer.tokens_per_s,
                        offer.price ? std::format("{:.2f}", *offer.price) : "-");
  }
  return text + std::format(
                    "\nEach device is a machine of its own, on 1 Gbit/s. The speeds come from the makers' "
                    "figures: {}.\n",
                    cluster::kCatalogueErrors);
}

}  // namespace millrace::tune
