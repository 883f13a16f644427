#pragma once

#include <optional>
#include <vector>

#include "plan/plan.h"

// Whether the machines can hold the model at all, whatever their links and speeds.
namespace millrace::plan {

// Returns what is lacking if the machines cannot hold the model, and nothing if they can.
std::optional<NoFit> find_shortage(const Problem& problem);

// An order of machines in which one pipeline holds the most layers.
std::vector<int> roomiest_chain(const Problem& problem);

// The most layers that `machine` may hold however much memory it has, and whether memory limits it too.
int layer_limit(const Problem& problem, int machine);
bool limited_by_memory(const Problem& problem, int machine);

}  // namespace millrace::plan
