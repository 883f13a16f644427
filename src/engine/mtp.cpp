#include "engine/mtp.h"

#include <algorithm>

namespace millrace::engine {
namespace {

// An entry's latest token, with the state that goes with it.
struct Guesser {
  std::size_t entry = 0;
  llama::Row row;
  int left = 0;
  std::vector<float> state;
};

}  // namespace

void guess_with_mtp(llama::Runner& runner, const llama::Anatomy& anatomy, std::span<const Finished> batch,
                    const GuessHandler& choose) {
  const std::size_t width = anatomy.width;
  std::vector<llama::Row> rows;
  std::vector<float> in;
  std::vector<float> out;
  std::vector<Guesser> guessers;
  std::vector<Guesser> asking;  // By row, for the rows that have logits.
  const auto run = [&] {
    out.resize(in.size());
    asking.resize(rows.size());
    if (!rows.empty()) {
      runner.run_mtp(rows, in, out, [&](int row, std::span<float> logits) {
        Guesser& guesser = asking[row];
        guesser.row = {choose(guesser.entry, logits), rows[row].position + 1, rows[row].slot, true};
        const auto state = std::span(out).subspan(row * width, width);
        guesser.state.assign(state.begin(), state.end());
        if (--guesser.left > 0) guessers.push_back(std::move(guesser));
      });
    }
    rows.clear();
    in.clear();
    asking.clear();
  };
  const auto add = [&](llama::Row row, std::span<const float> state, Guesser guesser) {
    if (std::ssize(rows) == anatomy.batch_tokens) run();
    rows.push_back(row);
    in.insert(in.end(), state.begin(), state.end());
    asking.push_back(std::move(guesser));
  };

  int spare_rows = llama::kMostGuessedRows;
  for (std::size_t index = 0; index < batch.size(); ++index) {
    const auto& [entry, sequel, slot, states] = batch[index];
    if (std::ranges::count(rows, slot, &llama::Row::slot) > 0) run();
    // An entry after one whose drafts were rejected follows tokens that the cache never got.
    if (runner.mtp_length(slot) < entry->position) continue;
    const bool is_latest = std::ranges::count(batch.subspan(index + 1), slot, &Finished::slot) == 0;
    const int guesses = is_latest ? std::min(sequel.guesses, spare_rows) : 0;
    spare_rows -= guesses;
    for (int i = 0; i < sequel.kept; ++i) {
      const bool last = i + 1 == sequel.kept;
      add({last ? sequel.next : entry->token_ids[i + 1], entry->position + i, slot, last && guesses > 0},
          states.subspan(i * width, width), {.entry = index, .left = guesses});
    }
  }
  for (run(); !guessers.empty(); run()) {
    for (const Guesser& guesser : std::exchange(guessers, {}))
      add(guesser.row, guesser.state, {.entry = guesser.entry, .left = guesser.left});
  }
  for (const auto& [entry, sequel, slot, states] : batch) {
    if (sequel.guesses > 1) runner.shorten_mtp(slot, entry->position + entry->tokens);
  }
}

}  // namespace millrace::engine
