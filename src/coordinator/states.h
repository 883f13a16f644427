#pragma once

#include <algorithm>
#include <array>
#include <optional>

// The states of workers and stages, and every transition between them. docs/coordinator.md draws both tables.
namespace millrace::coordinator {

enum class WorkerState {
  kActive,
  kDraining,  // Its work is being moved elsewhere, so that it can exit.
  kSilent,    // It has stopped answering, and may be asleep. Its stages and their KV are kept for it.
  kClosed,    // Its connection was closed. Unless it connects again at once, its process has ended.
  kGone,
};
enum class WorkerEvent { kDrain, kSilence, kClose, kResume, kGiveUp };

enum class StageState {
  kPlanned,
  kFetching,
  kFetched,  // Its weights are on every member's disk, and it waits for memory.
  kLoading,
  kLoaded,  // It is in memory, and waits for the rest of its plan.
  kServing,
  kUnloading,
  kGone,
};
// The coordinator orders the first four events. Each of the last three happens once every member has reported
// it.
enum class StageEvent { kFetch, kLoad, kServe, kUnload, kFetched, kLoaded, kUnloaded };

template <typename State, typename Event>
struct Transition {
  State from;
  Event event;
  State to;
};

inline constexpr auto kWorkerTransitions = [] {
  using enum WorkerState;
  using enum WorkerEvent;
  return std::to_array<Transition<WorkerState, WorkerEvent>>({
      {kActive, kDrain, kDraining},
      {kActive, kSilence, kSilent},
      {kActive, kClose, kClosed},
      {kActive, kResume, kActive},
      {kActive, kGiveUp, kGone},
      {kDraining, kSilence, kGone},
      {kDraining, kClose, kGone},
      {kDraining, kGiveUp, kGone},
      {kSilent, kResume, kActive},
      {kSilent, kGiveUp, kGone},
      {kClosed, kResume, kActive},
      {kClosed, kGiveUp, kGone},
  });
}();

inline constexpr auto kStageTransitions = [] {
  using enum StageState;
  using Event = StageEvent;
  return std::to_array<Transition<StageState, StageEvent>>({
      {kPlanned, Event::kFetch, kFetching},
      {kFetching, Event::kFetched, kFetched},
      {kFetched, Event::kLoad, kLoading},
      {kLoading, Event::kLoaded, kLoaded},
      {kLoaded, Event::kServe, kServing},
      {kPlanned, Event::kUnload, kGone},
      {kFetching, Event::kUnload, kUnloading},
      {kFetched, Event::kUnload, kUnloading},
      {kLoading, Event::kUnload, kUnloading},
      {kLoaded, Event::kUnload, kUnloading},
      {kServing, Event::kUnload, kUnloading},
      {kUnloading, Event::kUnloaded, kGone},
  });
}();

// Empty if the table has no such transition. The event is then ignored: it was overtaken by another.
template <typename State, typename Event, std::size_t kCount>
std::optional<State> next_state(const std::array<Transition<State, Event>, kCount>& table, State from,
                                Event event) {
  const auto found = std::ranges::find_if(
      table, [&](const auto& transition) { return transition.from == from && transition.event == event; });
  return found == table.end() ? std::nullopt : std::optional(found->to);
}

}  // namespace millrace::coordinator
