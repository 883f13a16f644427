#include "schedule/saving.h"

#include "schedule/saving_costs.h"

namespace millrace::schedule {
namespace {

constexpr int kUsualChunkTokens = 256;
// Past its start, a prompt's checkpoints are between these two multiples further apart than a reply's.
constexpr int kLeastPromptIntervals = 2;
constexpr int kMostPromptIntervals = 16;

}  // namespace

bool Saving::is_stored(const Request& request) const {
  return store_.catalog != nullptr && request.cache_group && request.length >= options().least_tokens;
}

bool Saving::saves(const Sequence& sequence) const {
  return sequence.request != nullptr && is_stored(*sequence.request) &&
         std::ranges::all_of(sequence.nodes, [](const Node* node) { return node->stage.store.holder != 0; });
}

bool Saving::has(const Segment& segment) const {
  return store_.catalog->covers(segment.name, {0, ledger_.layers});
}

SegmentChain& Saving::chain_of(Request& request) const {
  if (!request.chain)
    request.chain.emplace(store_.identity + '\0' + *request.cache_group, options().segment_tokens);
  return *request.chain;
}

void Saving::begin(Sequence& sequence) {
  Request& request = *sequence.request;
  sequence.checkpointed = sequence.sent;
  if (!saves(sequence)) return;
  sequence.checkpoints = {request.length - kReplyOpeningTokens, request.system_tokens};
  // Where this prompt parts from a stored one, later prompts may part too.
  const int common = whole_segments_held(request, request.length) * options().segment_tokens;
  if (common > sequence.sent + options().checkpoint_tokens) sequence.checkpoints.push_back(common);
  ledger_.actions.emplace_back(Keep{names_of(request)});
}

void Saving::add_segments(Sequence& sequence, int end, std::vector<Segment>& saves) const {
  Request& request = *sequence.request;
  const int size = options().segment_tokens;
  for (; sequence.saved + size <= end; sequence.saved += size) {
    const Segment segment = chain_of(request).segment(sequence.saved / size, request.tokens);
    if (!has(segment)) saves.push_back(segment);
  }
}

void Saving::add_checkpoint(Sequence& sequence, int end, std::vector<Segment>& saves) const {
  if (end < options().segment_tokens) return;
  const Segment checkpoint = chain_of(*sequence.request).checkpoint(end, sequence.request->tokens);
  sequence.checkpointed = std::max(sequence.checkpointed, end);
  if ((ledger_.needs_snapshots || checkpoint.begin < end) && !has(checkpoint)) saves.push_back(checkpoint);
}

// A prompt is computed far faster than a reply. So its checkpoints are spaced to take no more room than the
// KV between them, within limits. They are closer near its start, which is all that a compaction keeps.
int Saving::checkpoint_interval(const Sequence& sequence, bool in_prompt) const {
  const int usual = options().checkpoint_tokens;
  if (!in_prompt) return usual;
  double token_bytes = 1;
  double state_bytes = 0;
  for (const Node* node : sequence.nodes) {
    token_bytes += node->stage.store.token_bytes;
    state_bytes += node->stage.store.state_bytes;
  }
  const double by_room = std::clamp<double>(state_bytes / token_bytes, kLeastPromptIntervals * usual,
                                            kMostPromptIntervals * usual);
  return std::clamp(sequence.checkpointed / 2, usual, static_cast<int>(by_room));
}

// Batch work is seldom continued, and would push conversations out of the store. So it is saved only when it
// is interrupted.
void Saving::add_saves(Sequence& sequence, const PendingPass& pending, Pass& pass) {
  if (pending.guess || !saves(sequence) || sequence.request->claim.is_batch) return;
  const int end = pending.position + pending.count;
  add_segments(sequence, end, pass.saves);
  for (const int position : sequence.checkpoints) {
    if (pending.chunk && position >= pending.position && position < end)
      add_checkpoint(sequence, position, pass.saves);
  }
  if (!ledger_.needs_snapshots) return;
  // A checkpoint at the start of a pass does not make the stages cut the pass in two.
  if (pending.position >= sequence.checkpointed + checkpoint_interval(sequence, pending.chunk))
    add_checkpoint(sequence, pending.position, pass.saves);
}

void Saving::stop(Sequence& sequence, int reusable_tokens, bool has_ended) {
  Request& request = *sequence.request;
  if (!saves(sequence) || !sequence.opened || (request.claim.is_batch && has_ended)) return;
  LastSaves& last = last_saves_[sequence.id] = {.order = Save{sequence.id, sequence.route},
                                                .keep = Keep{names_of(request)}};
  add_segments(sequence, std::max(reusable_tokens, sequence.computed), last.order.segments);
  add_checkpoint(sequence, reusable_tokens, last.order.segments);
  // A request that starts again must compute its last token.
  const int furthest = std::min(sequence.checkpointed, request.length - (has_ended ? 0 : 1));
  last.furthest = chain_of(request).checkpoint(furthest, request.tokens);
  last.keep.names.push_back(last.furthest.name);
  for (const Hop& hop : *sequence.route) last.awaited.push_back(hop.stage);
}

void Saving::send_last_saves(const Sequence& sequence) {
  const auto last = last_saves_.find(sequence.id);
  if (last != last_saves_.end() && !std::exchange(last->second.is_sent, true))
    ledger_.actions.emplace_back(std::move(last->second.order));
}

void Saving::on(const Saved& event) {
  const auto last = last_saves_.find(event.sequence);
  if (last == last_saves_.end() || !last->second.is_sent) return;
  std::erase(last->second.awaited, event.stage);
  if (!last->second.awaited.empty()) return;
  ledger_.actions.emplace_back(std::move(last->second.keep));
  last_saves_.erase(last);
}

void Saving::abandon(SequenceId sequence) { last_saves_.erase(sequence); }

void Saving::forget_lost_stages() {
  std::erase_if(last_saves_, [&](auto& entry) {
    std::erase_if(entry.second.awaited,
                  [&](StageId stage) { return ledger_.network.find(stage) == nullptr; });
    return entry.second.awaited.empty();
  });
}

bool Saving::is_saving_on(StageId stage) const {
  return std::ranges::any_of(
      last_saves_, [&](const auto& entry) { return std::ranges::count(entry.second.awaited, stage) > 0; });
}

bool Saving::is_saving_prefix_of(Request& request, int tokens) const {
  const auto is_away = [&](StageId stage) { return ledger_.network.find(stage)->stage.is_away; };
  return is_stored(request) && std::ranges::any_of(last_saves_, [&](const auto& entry) {
           const Segment& furthest = entry.second.furthest;
           return furthest.end > tokens + options().segment_tokens && furthest.end < request.length &&
                  std::ranges::none_of(entry.second.awaited, is_away) &&
                  chain_of(request).checkpoint(furthest.end, request.tokens).name == furthest.name;
         });
}

int Saving::whole_segments_held(Request& request, int most_tokens) const {
  int count = 0;
  while ((count + 1) * options().segment_tokens <= most_tokens &&
         has(chain_of(request).segment(count, request.tokens)))
    ++count;
  return count;
}

std::optional<Segment> Saving::checkpoint_after(Request& request, int whole_segments, int most_tokens) const {
  std::optional<Segment> longest;
  SegmentChain& chain = chain_of(request);
  for (const SegmentName name :
       store_.catalog->names_with(chain.checkpoint_family(whole_segments, request.tokens))) {
    const int count = SegmentChain::checkpoint_tokens(name);
    const int end = whole_segments * options().segment_tokens + count;
    if (count >= options().segment_tokens || end > most_tokens || (longest && end < longest->end)) continue;
    if (const Segment own = chain.checkpoint(end, request.tokens); own.name == name && has(own))
      longest = own;
  }
  return longest;
}

std::vector<Segment> Saving::find(Request& request) const {
  if (!is_stored(request)) return {};
  const int most_tokens = std::min(request.length - 1, request.restorable_tokens);
  int whole = whole_segments_held(request, most_tokens);
  std::optional<Segment> checkpoint = checkpoint_after(request, whole, most_tokens);
  while (ledger_.needs_snapshots && !checkpoint && whole > 0)
    checkpoint = checkpoint_after(request, --whole, most_tokens);
  std::vector<Segment> segments;
  segments.reserve(whole + 1);
  for (int index = 0; index < whole; ++index)
    segments.push_back(chain_of(request).segment(index, request.tokens));
  if (checkpoint) segments.push_back(*checkpoint);
  return segments;
}

// The stages work side by side in both cases, so the slowest decides.
bool Saving::pays(std::span<const Segment> segments, const std::vector<Node*>& nodes, int from) const {
  if (segments.empty() || segments.back().end <= from) return false;
  const double tokens = segments.back().end - from;
  const double chunk = std::min<double>(tokens, kUsualChunkTokens);
  const Load load{.prompt_tokens = chunk, .prompt_context = chunk * (from + tokens / 2)};
  double computing_s = 0;
  double reading_s = 0;
  for (const Node* node : nodes) {
    computing_s = std::max(computing_s, node->stage.seconds(load) / node->speed * tokens / chunk);
    reading_s = std::max(reading_s, restoring_s(*store_.catalog, node->stage, segments));
  }
  return reading_s < computing_s;
}

bool Saving::is_near(const Segment& segment, const Node& node) const {
  return has_on_own_disk(*store_.catalog, node.stage, segment);
}

void Saving::restore(Sequence& sequence, std::vector<Segment> segments) {
  for (const Segment& segment : segments) {
    if (!std::ranges::all_of(sequence.nodes, [&](const Node* node) { return is_near(segment, *node); }))
      sequence.fetched_tokens += segment.end - segment.begin;
  }
  for (const Hop& hop : *sequence.route) sequence.restoring.push_back(hop.stage);
  ledger_.actions.emplace_back(
      Restore{sequence.id, sequence.request->id, sequence.route, std::move(segments)});
}

std::vector<SegmentName> Saving::names_of(Request& request) const {
  if (!is_stored(request)) return {};
  std::vector<SegmentName> names;
  const int size = options().segment_tokens;
  for (int index = 0; index <= request.length / size; ++index) {
    if (request.system_tokens > 0 && index == request.system_tokens / size)
      names.push_back(chain_of(request).checkpoint(request.system_tokens, request.tokens).name);
    if (index < request.length / size) names.push_back(chain_of(request).segment(index, request.tokens).name);
  }
  const std::vector<Segment> stored = find(request);
  if (!stored.empty() && stored.back().is_checkpoint) names.push_back(stored.back().name);
  return names;
}

}  // namespace millrace::schedule
