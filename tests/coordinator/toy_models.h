#pragma once

#include "coordinator/planner.h"

// What a coordinator is given to serve toy models.
namespace millrace::toy {

inline constexpr int kModels =
    4;  // One drafts from repeats, one with an MTP layer, one with a draft model, and the last embeds.
inline constexpr const char* kDrafterName = "drafter";
inline constexpr int kContextTokens = 128;
// Workers hold any one of the models at its whole context if they have so many bytes, after each has wasted
// some.
inline constexpr std::uint64_t kEnoughBytes = 2'200'000;
inline constexpr std::uint64_t kWastedBytes = 450'000;

const std::shared_ptr<const coordinator::ModelSpec>& model_spec(int number);
// Null unless that model has a draft model, which is held by the worker named kDrafterName.
std::shared_ptr<const coordinator::ModelSpec> draft_spec(int number);

// The real search for a layout takes seconds. This one fills the machines in some order, or makes a group of
// two, or leaves well alone, as `whim` has it.
plan::Outcome find_layout(const coordinator::Question& question, std::uint64_t whim);

}  // namespace millrace::toy
