#include "llama/logit_reader.h"

namespace millrace::llama {

void LogitReader::read(const CutGraph& graph, Executor& executor, std::span<const int> wanted,
                       std::span<const float> temperatures, const RowHandler& on_logits) {
  const ggml_tensor* logits = graph.logits();
  if (model_.group() != nullptr && !gather(logits, executor)) return;
  const std::optional<Shortlists>& lists = graph.shortlists();
  for (std::size_t row = 0; row < wanted.size(); ++row) {
    if (wanted[row] < 0) continue;
    const auto whole = [&] { return whole_row(logits, executor, row); };
    if (!lists) {
      on_logits(wanted[row], Logits(whole()));
      continue;
    }
    const std::size_t first = row * kShortlistTokens;
    on_logits(
        wanted[row],
        Logits(
            {.tokens = {static_cast<const Token*>(executor.result(lists->tokens)) + first, kShortlistTokens},
             .logits = {static_cast<const float*>(executor.result(lists->logits)) + first, kShortlistTokens},
             .temperature = temperatures[row],
             .share = static_cast<const float*>(executor.result(lists->shares))[row]},
            whole));
  }
}

// Returns whether this is the leader, which then has the other members' parts of the vocabulary.
bool LogitReader::gather(const ggml_tensor* logits, const Executor& executor) {
  Group& group = *model_.group();
  GroupShare share = group.share();
  const bool leads = share.member == 0;
  const Split& vocabulary = *model_.shards().at(model_.model().output).first;
  others_.resize(leads ? share.members() : 0);
  for (share.member = 1; share.member < std::ssize(others_); ++share.member)
    others_[share.member].resize(logits->ne[1] * shard_of(vocabulary, share, 1).size());
  group.gather(
      {static_cast<const float*>(executor.result(logits)), static_cast<std::size_t>(ggml_nelements(logits))},
      others_);
  group.check();
  return leads;
}

std::span<float> LogitReader::whole_row(const ggml_tensor* logits, Executor& executor, std::size_t row) {
  std::span<float> values = executor.row(logits, static_cast<std::int64_t>(row));
  if (model_.group() != nullptr) {
    joined_.assign(values.begin(), values.end());
    for (const std::span<const float> part : others_) {
      const std::size_t width = part.size() / logits->ne[1];
      std::ranges::copy(part.subspan(row * width, width), std::back_inserter(joined_));
    }
    values = joined_;
  }
  return values.first(std::min(values.size(), vocabulary_));
}

}  // namespace millrace::llama
