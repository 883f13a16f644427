#include "plan/fit.h"

#include <algorithm>
#include <format>
#include <limits>
#include <utility>

#include "base/text.h"
#include "base/units.h"
#include "cluster/helix_costs.h"

namespace millrace::plan {
namespace {

constexpr std::size_t kMachinesToEnlarge = 16;

// The layers that a machine can hold in each place in a pipeline.
struct Room {
  int machine = 0;
  std::uint64_t memory_bytes = 0;
  int limit = 0;
  int middle = 0;
  int first = 0;
  int last = 0;
  bool whole = false;
};

constexpr std::size_t kMostToPermute = 5;

std::uint64_t bytes_per_layer(const Problem& problem) {
  return std::max<std::uint64_t>(bytes_needed(problem, {0, problem.model.layers}) / problem.model.layers, 1);
}

bool holds(const Problem& problem, const Room& room, LayerRange range) {
  return range.size() <= room.limit &&
         (!limited_by_memory(problem, room.machine) ||
          bytes_needed(problem, range, problem.cluster.machine(room.machine)) <= room.memory_bytes);
}

// The last cut that the machine reaches from `begin`.
int reach(const Problem& problem, const Room& room, int begin) {
  const std::vector<int>& cuts = problem.model.cuts();
  return *(std::partition_point(std::ranges::upper_bound(cuts, begin), cuts.end(),
                                [&](int end) { return holds(problem, room, {begin, end}); }) -
           1);
}

Room room_of(const Problem& problem, int machine, std::uint64_t extra_bytes) {
  const int layers = problem.model.layers;
  const std::vector<int>& cuts = problem.model.cuts();
  Room room{machine, problem.cluster.machine(machine).memory_bytes + extra_bytes,
            layer_limit(problem, machine)};
  room.first = reach(problem, room, 0);
  room.last = layers - *std::partition_point(cuts.begin(), cuts.end() - 1, [&](int begin) {
                return !holds(problem, room, {begin, layers});
              });
  room.whole = room.first == layers;
  room.middle = std::max(room.first, room.last);
  for (const int begin : {cuts[1], cuts[(cuts.size() - 1) / 2]})
    room.middle = std::max(room.middle, reach(problem, room, begin) - begin);
  return room;
}

// Returns the rooms of the machines that can hold a layer, and of the machine being enlarged, the roomiest
// first.
std::vector<Room> rooms_of(const Problem& problem, int enlarged = -1, std::uint64_t extra_bytes = 0) {
  std::vector<Room> rooms;
  rooms.reserve(problem.cluster.size());
  for (int i = 0; i < problem.cluster.size(); ++i)
    rooms.push_back(room_of(problem, i, i == enlarged ? extra_bytes : 0));
  std::erase_if(rooms, [](const Room& room) { return room.middle == 0; });
  std::ranges::stable_sort(rooms, std::greater{}, &Room::middle);
  return rooms;
}

// Puts at the two ends the machines that lose the fewest layers there.
void choose_ends(std::vector<Room>& rooms) {
  if (const auto whole = std::ranges::find_if(rooms, &Room::whole); whole != rooms.end()) {
    rooms = {Room(*whole)};
    return;
  }
  int least_loss = std::numeric_limits<int>::max();
  std::size_t first = 0;
  std::size_t last = 0;
  for (std::size_t a = 0; a < rooms.size(); ++a) {
    for (std::size_t b = 0; b < rooms.size() && least_loss > 0; ++b) {
      const int loss = rooms[a].middle - rooms[a].first + rooms[b].middle - rooms[b].last;
      if (a == b || rooms[a].first == 0 || rooms[b].last == 0 || loss >= least_loss) continue;
      least_loss = loss;
      first = a;
      last = b;
    }
  }
  if (first == last) return;
  std::swap(rooms[first], rooms.front());
  std::swap(rooms[last == 0 ? first : last], rooms.back());
}

// Orders the machines, and drops those of no use, so that they hold the model. False if no such order is
// found.
bool arrange(const Problem& problem, std::vector<Room>& rooms) {
  const auto works = [&] {
    std::vector<Room> chain;
    int at = 0;
    for (const Room& room : rooms) {
      const int end = reach(problem, room, at);
      if (std::exchange(at, end) < end) chain.push_back(room);
    }
    if (at == problem.model.layers) rooms = std::move(chain);
    return at == problem.model.layers;
  };
  choose_ends(rooms);
  if (works()) return true;
  if (problem.model.is_uniform() || rooms.size() > kMostToPermute) return false;
  std::ranges::sort(rooms, {}, &Room::machine);
  do {
    if (works()) return true;
  } while (std::ranges::next_permutation(rooms, {}, &Room::machine).found);
  return false;
}

bool fits(const Problem& problem, int enlarged = -1, std::uint64_t extra_bytes = 0) {
  std::vector<Room> rooms = rooms_of(problem, enlarged, extra_bytes);
  return arrange(problem, rooms);
}

}  // namespace

bool limited_by_memory(const Problem& problem, int machine) {
  return problem.capacities.empty() && !cluster::HelixCosts::of(problem.cluster.machine(machine));
}

int layer_limit(const Problem& problem, int machine) {
  const cluster::Machine& holder = problem.cluster.machine(machine);
  int limit = std::clamp(holder.max_layers.value_or(problem.model.layers), 0, problem.model.layers);
  if (!problem.capacities.empty()) {
    const auto rows = problem.capacities.find(lower(holder.type));
    if (rows == problem.capacities.end()) return 0;
    while (limit > 0 && !rows->second.contains(limit)) --limit;
  } else if (!limited_by_memory(problem, machine)) {
    while (limit > 0 &&
           holding_of(problem, machine, {0, limit}).kv_blocks * kKvBlockTokens < problem.context_tokens)
      --limit;
  }
  return limit;
}

std::vector<int> roomiest_chain(const Problem& problem) {
  std::vector<Room> rooms = rooms_of(problem);
  arrange(problem, rooms);
  std::vector<int> chain(rooms.size());
  std::ranges::transform(rooms, chain.begin(), &Room::machine);
  return chain;
}

std::optional<NoFit> find_shortage(const Problem& problem) {
  if (fits(problem)) return std::nullopt;
  const int layers = problem.model.layers;
  const std::uint64_t whole_bytes = bytes_needed(problem, {0, layers});
  if (problem.cluster.size() == 0)
    return NoFit{.short_bytes = whole_bytes, .message = "there are no machines"};
  int allowed = 0;
  int held = 0;
  std::vector<int> growable;
  for (int i = 0; i < problem.cluster.size(); ++i) {
    allowed += layer_limit(problem, i);
    held += room_of(problem, i, 0).middle;
    if (limited_by_memory(problem, i)) growable.push_back(i);
  }
  if (allowed < layers) {
    return NoFit{
        .short_layers = layers - allowed,
        .message = std::format("the model does not fit: short by {} of its {} layers, given each machine's "
                               "max layers",
                               layers - allowed, layers)};
  }
  // The shortage is the least extra memory with which one machine would make the model fit. Where max layers
  // rule that out, it is what the missing layers take.
  std::ranges::stable_sort(growable, std::greater{},
                           [&](int i) { return problem.cluster.machine(i).memory_bytes; });
  growable.resize(std::min(growable.size(), kMachinesToEnlarge));
  std::optional<std::uint64_t> least;
  for (const int machine : growable) {
    std::uint64_t low = 0;
    std::uint64_t high = least.value_or(whole_bytes);
    if (!fits(problem, machine, high)) continue;
    while (high - low > 1) {
      const std::uint64_t middle = low + (high - low) / 2;
      (fits(problem, machine, middle) ? high : low) = middle;
    }
    least = high;
  }
  const std::uint64_t short_bytes = least.value_or(std::max(layers - held, 1) * bytes_per_layer(problem));
  return NoFit{
      .short_bytes = short_bytes,
      .message = std::format("the model does not fit: short by {} (it takes {} with KV for a context of {} "
                             "tokens); add a machine, quantize it or shorten the context",
                             format_bytes(short_bytes), format_bytes(whole_bytes), problem.context_tokens)};
}

}  // namespace millrace::plan
