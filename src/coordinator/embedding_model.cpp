#include "coordinator/embedding_model.h"

#include <nlohmann/json.hpp>
#include <numeric>

#include "base/error.h"

namespace millrace::coordinator {
namespace {

// A job takes no more passages once it has this many tokens, because the worker's other models wait while it
// runs.
constexpr std::size_t kJobTokens = 512;
constexpr int kJobsInFlight = 2;
constexpr int kMostCrashes = 3;  // A request fails after more crashes than this, since it may be their cause.
constexpr double kBacklogForCopyS = 5;
constexpr double kSpareCopyS = 600;

}  // namespace

std::optional<GenerationId> EmbeddingModel::submit(Embedding embedding) {
  if (!queue_.has_room(embedding.turn)) return std::nullopt;
  const GenerationId id = ++last_number_;
  const std::size_t count = embedding.passages.size();
  Request& request =
      requests_[id] = {std::move(embedding), held_up_s(), {}, std::deque<std::size_t>(count), count};
  std::iota(request.unsent.begin(), request.unsent.end(), 0);
  for (const Passage& passage : request.embedding.passages) request.tokens += std::ssize(passage.tokens);
  queue_.add(request.embedding.turn, request.tokens);
  dispatch();
  return id;
}

std::optional<EmbeddingModel::Request> EmbeddingModel::take_out(GenerationId id) {
  const auto node = requests_.extract(id);
  if (!node) return std::nullopt;
  queue_.remove(node.mapped().embedding.turn, node.mapped().tokens);
  return std::move(node.mapped());
}

void EmbeddingModel::end(GenerationId id, const std::string& failure) {
  if (std::optional<Request> request = take_out(id))
    request->embedding.on_end(std::move(request->values), failure);
}

int EmbeddingModel::jobs_of(StageId stage) const {
  return static_cast<int>(
      std::ranges::count(jobs_, stage, [](const auto& entry) { return entry.second.stage; }));
}

// Users take turns, a job at a time.
std::optional<GenerationId> EmbeddingModel::next_request() const {
  std::optional<std::tuple<bool, std::uint64_t, int, GenerationId>> next;
  for (const auto& [id, request] : requests_) {
    const Turn& turn = request.embedding.turn;
    const std::tuple rank(turn.is_batch, last_turns_.contains(turn.user) ? last_turns_.at(turn.user) : 0,
                          turn.priority, id);
    if (!request.unsent.empty() && (!next || rank < *next)) next = rank;
  }
  return next ? std::optional(std::get<3>(*next)) : std::nullopt;
}

void EmbeddingModel::dispatch() {
  while (const std::optional<GenerationId> id = copies_.empty() ? std::nullopt : next_request()) {
    Request& request = requests_.at(*id);
    const Turn& turn = request.embedding.turn;
    const StageId stage = std::ranges::min(copies_, {}, [&](StageId copy) { return jobs_of(copy); });
    if (jobs_of(stage) >= (turn.is_batch ? 1 : kJobsInFlight)) return;
    wire::EmbedT embed;
    embed.stage = stage;
    embed.is_batch = turn.is_batch;
    embed.job = ++last_number_;
    last_turns_[turn.user] = embed.job;
    Job& job = jobs_[embed.job] = {stage, *id};
    for (std::size_t tokens = 0; tokens < kJobTokens && !request.unsent.empty(); request.unsent.pop_front()) {
      const Passage& passage = request.embedding.passages[job.passages.emplace_back(request.unsent.front())];
      embed.passages.push_back(std::make_unique<wire::PassageT>(
          wire::PassageT{.tokens = passage.tokens, .second = passage.second}));
      tokens += passage.tokens.size();
    }
    pool_.cluster.send_to_stage(stage, std::move(embed));
  }
}

void EmbeddingModel::receive(const Stage& /*stage*/, wire::Message& message) {
  const wire::EmbeddedT* embedded = message.AsEmbedded();
  if (embedded == nullptr) throw Error("it sent {} for an embedding model", wire::EnumNameBody(message.type));
  if (!jobs_.contains(embedded->job)) return;  // The job was given to another copy meanwhile.
  const std::size_t width = spec_->listing->embedder->width;
  if (embedded->error.empty() && embedded->values.size() != jobs_.at(embedded->job).passages.size() * width)
    throw Error("it sent embeddings of the wrong size");
  const Job job = std::move(jobs_.extract(embedded->job).mapped());
  if (!embedded->error.empty()) end(job.request, embedded->error);
  if (requests_.contains(job.request)) {
    Request& request = requests_.at(job.request);
    request.values.resize(request.embedding.passages.size() * width);
    for (std::size_t i = 0; i < job.passages.size(); ++i) {
      std::copy_n(&embedded->values[i * width], width, &request.values[job.passages[i] * width]);
      request.tokens_done += std::ssize(request.embedding.passages[job.passages[i]].tokens);
    }
    request.unanswered -= job.passages.size();
    if (request.unanswered == 0) end(job.request, {});
  }
  dispatch();
}

void EmbeddingModel::reroute() {
  const Cluster& cluster = pool_.cluster;
  const bool lacks_staying_copy = usable_stages(false).empty();
  copies_.clear();
  for (const Stage* stage : usable_stages(lacks_staying_copy)) copies_.push_back(stage->id);
  set_usable_context(copies_.empty() ? 0 : spec_->options.context_tokens, lacks_staying_copy);

  std::set<GenerationId> suspects;
  std::erase_if(jobs_, [&](const auto& entry) {
    const Job& job = entry.second;
    const Stage* stage = cluster.live_stage(job.stage);
    if (stage != nullptr && !cluster.is_away(*stage)) return false;
    if (!requests_.contains(job.request)) return true;
    std::ranges::copy(job.passages, std::front_inserter(requests_.at(job.request).unsent));
    if (stage != nullptr && cluster.has_member_in(*stage, WorkerState::kClosed)) suspects.insert(job.request);
    return true;
  });
  for (const GenerationId id : suspects) {
    if (requests_.contains(id) && ++requests_.at(id).crashes > kMostCrashes)
      end(id, "the workers that ran it keep failing");
  }
  dispatch();
}

// Asks for one more copy of the model each time that a backlog lasts kBacklogForCopyS. Goes back to one copy
// once no passage has waited for kSpareCopyS.
void EmbeddingModel::follow_load() {
  const bool has_backlog = next_request().has_value() && std::ssize(copies_) >= wanted_copies_;
  backlog_s_ = has_backlog ? backlog_s_ + wire::kTickS : 0;
  calm_s_ = next_request() ? 0 : calm_s_ + wire::kTickS;
  int wanted = wanted_copies_;
  if (backlog_s_ > kBacklogForCopyS) ++wanted;
  if (calm_s_ > kSpareCopyS) wanted = 1;
  has_changed_copies_ |= std::exchange(wanted_copies_, wanted) != wanted;
}

void EmbeddingModel::refuse_overdue() {
  std::vector<GenerationId> overdue;
  for (const auto& [id, request] : requests_) {
    if (!request.embedding.turn.is_batch && has_waited_too_long(request.could_run_s)) overdue.push_back(id);
  }
  for (const GenerationId id : overdue) end(id, obstacle());
}

void EmbeddingModel::add_demand(Demand& demand) const {
  demand.copies = wanted_copies_;
  for (const auto& [id, request] : requests_)
    demand.urgency = std::max(demand.urgency, request.embedding.turn.is_batch ? Demand::Urgency::kBatch
                                                                              : Demand::Urgency::kAwaited);
}

RequestProgress EmbeddingModel::progress(GenerationId id) const {
  if (!requests_.contains(id)) return {};
  const Request& request = requests_.at(id);
  return {request.unsent.size() < request.embedding.passages.size(), request.tokens_done};
}

Json EmbeddingModel::describe() const {
  const auto running =
      std::ranges::count_if(requests_, [&](const auto& entry) { return progress(entry.first).is_running; });
  Json json = describe_common();
  json["requests"] = {{"running", running}, {"waiting", std::ssize(requests_) - running}, {"resumed", 0}};
  return json;
}

}  // namespace millrace::coordinator
