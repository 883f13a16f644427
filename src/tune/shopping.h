#pragma once

#include <map>
#include <optional>

#include "base/json.h"
#include "plan/problem.h"

// Which devices of the catalogue would run a model at a wanted speed.
namespace millrace::tune {

// Some machines with one device each, all of one type.
struct Offer {
  std::string device;
  int count = 0;
  double tokens_per_s = 0;      // For one stream.
  std::optional<double> price;  // For all of them.
};

inline constexpr int kMostOfferedDevices = 8;

using Prices = std::map<std::string, double>;  // By the catalogue's name for the device.
// Reads the columns device and price. Throws InputError.
Prices read_prices(const fs::path& path);

// For each device, the fewest that hold the problem's model and context, and decode one stream at
// `tokens_per_s`. The cheapest come first, and then those without a price, the fewest and fastest first.
std::vector<Offer> find_offers(plan::Problem problem, double tokens_per_s, const Prices& prices);

Json offers_to_json(const std::vector<Offer>& offers);
std::string offers_to_text(const plan::Problem& problem, double tokens_per_s,
                           const std::vector<Offer>& offers);

}  // namespace millrace::tune
