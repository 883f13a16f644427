#pragma once

#include <optional>

#include "harvest/client/link.h"
#include "harvest/manager/launch.h"

// Starting keepers, and reaching those that an earlier manager started.
namespace millrace::harvest {

// Starts a keeper, which starts the command once it has a slot. The caller must reap the keeper. Throws
// Error.
pid_t start_keeper(const Launch& launch);

// A slot that was offered to a keeper, which holds it until either end closes `link`.
struct Lease {
  int slot = 0;
  Descriptor link;
};

// The slot in which the keeper's task is parked, or else an empty one that is not among `reserved`.
std::optional<int> choose_slot(const Board& board, pid_t keeper, const std::vector<int>& reserved = {});
// Offers a slot to a keeper. Returns nothing if the keeper is gone.
std::optional<Lease> offer_slot(const SharedBoard& board, int slot, const Launch& launch, pid_t keeper);

// Sends Message::kEnd or Message::kCancel to the keeper of a parked task.
void tell_keeper(const fs::path& folder, Message message);

// Whether a keeper, perhaps an earlier manager's, is still at work on the task with this folder.
bool keeper_is_alive(const fs::path& folder);

// How the latest run ended. Empty if its keeper was killed before it could say.
std::optional<Outcome> read_outcome(const fs::path& folder);

}  // namespace millrace::harvest
