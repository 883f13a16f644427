#include "engine/mtp.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

namespace millrace::engine {
namespace {

// An entry of the batch, and how many more draft tokens it wants after a row.
struct Guesser {
  std::size_t entry = 0;
  int left = 0;
};

// The rows of one run of the MTP layer, each with the entry that it drafts for.
struct Round {
  std::vector<llama::Row> rows;
  std::vector<Guesser> guessers;

  void add(llama::Row row, Guesser guesser) {
    rows.push_back(row);
    guessers.push_back(guesser);
  }
};

// Runs one round of the MTP layer, and adds to `next` the rows that go on from the new draft tokens.
void run_round(llama::Runner& runner, const Round& round, const GuessHandler& choose, Round& next) {
  runner.run_mtp(round.rows, [&](int index, const Logits& logits) {
    const auto [entry, left] = round.guessers[index];
    llama::Row row = round.rows[index];
    row.token = choose(entry, logits);
    ++row.position;
    if (left > 1) next.add(row, {entry, left - 1});
  });
}

}  // namespace

void guess_with_mtp(llama::Runner& runner, std::span<const Finished> batch, const GuessHandler& choose) {
  std::unordered_map<int, std::size_t> latest;  // Each slot's last entry.
  for (std::size_t index = 0; index < batch.size(); ++index) latest[batch[index].slot] = index;

  Round round;
  Round next;
  std::unordered_set<int> slots;  // The slots that already have rows in `round`.
  int spare_rows = llama::kMostGuessedRows;
  for (std::size_t index = 0; index < batch.size(); ++index) {
    const auto& [entry, acceptance, slot, first_state] = batch[index];
    if (!slots.insert(slot).second) {
      run_round(runner, std::exchange(round, {}), choose, next);
      slots = {slot};
    }
    // An entry after one whose drafts were rejected follows tokens that the cache never got.
    if (runner.mtp_length(slot) < entry->position) continue;
    const int guesses = latest[slot] == index ? std::min(acceptance.guesses, spare_rows) : 0;
    spare_rows -= guesses;
    for (int i = 0; i < acceptance.kept; ++i) {
      const bool last = i + 1 == acceptance.kept;
      round.add({.token = last ? acceptance.next : entry->token_ids[i + 1],
                 .position = entry->position + i,
                 .slot = slot,
                 .logits = last && guesses > 0,
                 .temperature = entry->shortlist_temperature(),
                 .state = first_state + i},
                {index, guesses});
    }
  }
  do {
    run_round(runner, round, choose, next);
    round = std::exchange(next, {});
  } while (!round.rows.empty());
  for (const auto& [entry, acceptance, slot, first_state] : batch) {
    if (acceptance.guesses > 1) runner.shorten_mtp(slot, entry->position + entry->tokens);
  }
}

}  // namespace millrace::engine
