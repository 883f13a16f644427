#include "coordinator/embedding_host.h"

#include <nlohmann/json.hpp>
#include <numeric>

#include "base/error.h"
#include "base/units.h"
#include "coordinator/describe.h"

namespace millrace::coordinator {
namespace {

constexpr std::size_t kJobTokens = 512;  // A worker's other models wait for a whole job.
constexpr int kJobsInFlight = 2;
constexpr int kMostLosses = 3;  // Of workers that were running one request, which may be the cause.
constexpr double kBacklogS = 5;
constexpr double kSpareCopyS = 600;
constexpr double kPlacingS = 3;

}  // namespace

EmbeddingHost::EmbeddingHost(Environment& environment, std::shared_ptr<const Listing> listing, Terms terms)
    : environment_(environment),
      listing_(std::move(listing)),
      terms_(terms),
      caught_up_s_(environment.now_s()),
      backlog_s_(caught_up_s_),
      had_copy_s_(caught_up_s_) {}

std::optional<GenerationId> EmbeddingHost::submit(Embedding embedding) {
  if (!queue_.has_room(embedding.turn)) return std::nullopt;
  const GenerationId id = ++last_number_;
  const std::size_t count = embedding.passages.size();
  Request& request = requests_[id] = {std::move(embedding), {}, std::deque<std::size_t>(count), count};
  std::iota(request.unsent.begin(), request.unsent.end(), 0);
  for (const Passage& passage : request.embedding.passages) request.tokens += std::ssize(passage.tokens);
  queue_.add(request.embedding.turn, request.tokens);
  dispatch();
  return id;
}

std::optional<EmbeddingHost::Request> EmbeddingHost::take_out(GenerationId id) {
  const auto node = requests_.extract(id);
  if (!node) return std::nullopt;
  queue_.remove(node.mapped().embedding.turn, node.mapped().tokens);
  return std::move(node.mapped());
}

void EmbeddingHost::cancel(GenerationId id) { take_out(id); }

void EmbeddingHost::end(GenerationId id, const std::string& failure) {
  if (std::optional<Request> request = take_out(id))
    request->embedding.on_end(std::move(request->values), failure);
}

int EmbeddingHost::jobs_of(MemberId id) const {
  return static_cast<int>(
      std::ranges::count(jobs_, id, [](const auto& entry) { return entry.second.holder; }));
}

// Users take turns, a job at a time.
std::optional<GenerationId> EmbeddingHost::next_request() const {
  std::optional<std::tuple<bool, std::uint64_t, int, GenerationId>> next;
  for (const auto& [id, request] : requests_) {
    const Turn& turn = request.embedding.turn;
    const std::tuple rank(turn.is_batch, last_turns_.contains(turn.user) ? last_turns_.at(turn.user) : 0,
                          turn.priority, id);
    if (!request.unsent.empty() && (!next || rank < *next)) next = rank;
  }
  return next ? std::optional(std::get<3>(*next)) : std::nullopt;
}

void EmbeddingHost::dispatch() {
  const bool has_staying_copy = std::ranges::any_of(
      roster_.members(), [](const auto& entry) { return entry.second.serving && !entry.second.draining; });
  while (const std::optional<GenerationId> id = next_request()) {
    Request& request = requests_.at(*id);
    const Member* holder = nullptr;
    int least = request.embedding.turn.is_batch ? 1 : kJobsInFlight;
    for (const auto& [member_id, member] : roster_.members()) {
      if (!member.serving || (member.draining && has_staying_copy) || jobs_of(member_id) >= least) continue;
      holder = &member;
      least = jobs_of(member_id);
    }
    if (holder == nullptr) return;
    wire::EmbedT embed;
    embed.is_batch = request.embedding.turn.is_batch;
    embed.job = last_turns_[request.embedding.turn.user] = ++last_number_;
    Job& job = jobs_[embed.job] = {holder->id, *id};
    for (std::size_t tokens = 0; tokens < kJobTokens && !request.unsent.empty(); request.unsent.pop_front()) {
      const Passage& passage = request.embedding.passages[job.passages.emplace_back(request.unsent.front())];
      embed.passages.push_back(std::make_unique<wire::PassageT>(
          wire::PassageT{.tokens = passage.tokens, .second = passage.second}));
      tokens += passage.tokens.size();
    }
    holder->send(std::move(embed));
  }
}

void EmbeddingHost::take(const Member& member, const wire::EmbeddedT& embedded) {
  const auto found = jobs_.find(embedded.job);
  if (found == jobs_.end() || found->second.holder != member.id)
    throw Error("it answered a job that it did not have");
  const std::size_t width = terms_.width;
  if (embedded.error.empty() && embedded.values.size() != found->second.passages.size() * width)
    throw Error("it sent embeddings of the wrong size");
  const Job job = std::move(jobs_.extract(found).mapped());
  if (!embedded.error.empty()) end(job.request, embedded.error);
  if (requests_.contains(job.request)) {
    Request& request = requests_.at(job.request);
    request.values.resize(request.embedding.passages.size() * width);
    for (std::size_t i = 0; i < job.passages.size(); ++i)
      std::copy_n(&embedded.values[i * width], width, &request.values[job.passages[i] * width]);
    request.unanswered -= job.passages.size();
    if (request.unanswered == 0) end(job.request, {});
  }
  dispatch();
}

wire::WelcomeT EmbeddingHost::welcome() const {
  return {.model_hash = listing_->hash, .context = terms_.context, .embeds = true};
}

void EmbeddingHost::handle(Member& member, wire::Message& message) {
  switch (message.type) {
    case wire::Body::Embedded:
      return take(member, *message.AsEmbedded());
    case wire::Body::Status:
      member.status = std::move(*message.AsStatus());
      return;
    case wire::Body::Transfer:
      member.transfer = std::move(*message.AsTransfer());
      return;
    case wire::Body::Drain:
      member.draining = true;
      return;
    case wire::Body::Prepared: {
      const wire::PreparedT& prepared = *message.AsPrepared();
      if (prepared.readiness >= wire::Readiness::Failed) return expel(member, prepared.error);
      if (!member.next || prepared.readiness != wire::Readiness::Loaded) return;
      member.fetched_bytes += prepared.fetched_bytes;
      roster_.set_serving(member, std::exchange(member.next, {}));
      roster_.record("planned", "", member.name + " holds the model");
      return dispatch();
    }
    default:
      throw Error("it sent an unexpected {}", wire::EnumNameBody(message.type));
  }
}

void EmbeddingHost::remove(MemberId id, const std::string& kind, const std::string& cause) {
  roster_.remove(id, kind, cause);
  std::set<GenerationId> hit;
  std::erase_if(jobs_, [&](const auto& entry) {
    const Job& job = entry.second;
    if (job.holder == id && requests_.contains(job.request)) {
      std::ranges::copy(job.passages, std::front_inserter(requests_.at(job.request).unsent));
      hit.insert(job.request);
    }
    return job.holder == id;
  });
  for (const GenerationId request : hit) {
    if (requests_.contains(request) && ++requests_.at(request).losses > kMostLosses)
      end(request, "the workers that ran it keep failing");
  }
  dispatch();
}

bool EmbeddingHost::has_copy() const {
  return std::ranges::any_of(roster_.members(), [](const auto& entry) {
    return !entry.second.draining && (entry.second.serving || entry.second.next);
  });
}

bool EmbeddingHost::wants_a_copy() const {
  return !has_copy() || environment_.now_s() > caught_up_s_ + kBacklogS;
}

void EmbeddingHost::place_copy(Member& member) {
  caught_up_s_ = environment_.now_s();
  wire::AssignT assign;
  assign.stage = static_cast<StageId>(++last_number_);
  assign.weight_bytes = terms_.memory_bytes;
  assign.context = terms_.context;
  assign.parts.push_back(std::make_unique<wire::PartT>(listing_->parts.at({})));
  listing_->put_source(assign);
  member.next = {.id = assign.stage, .layers = {0, terms_.layers}, .weight_bytes = assign.parts[0]->bytes};
  member.send(std::move(assign));
}

void EmbeddingHost::tick() {
  const double now_s = environment_.now_s();
  const bool is_loading =
      std::ranges::any_of(roster_.members(), [](const auto& entry) { return entry.second.next.has_value(); });
  (next_request() && !is_loading ? backlog_s_ : caught_up_s_) = now_s;
  // Before any worker has joined, requests wait.
  if (has_copy() || roster_.events().empty()) had_copy_s_ = now_s;
  const bool is_hopeless = now_s > had_copy_s_ + kPlacingS;

  int copies = 0;
  for (auto& [id, member] : roster_.members()) {
    member.left_out = "another worker holds the model";
    if (!member.serving || member.draining || ++copies == 1 || now_s < backlog_s_ + kSpareCopyS ||
        jobs_of(id) > 0)
      continue;
    member.send(wire::UnloadT{.stage = member.serving->id});
    roster_.set_serving(member, std::nullopt);
  }
  for (auto& [id, member] : roster_.members()) {
    if (!member.draining || jobs_of(id) > 0 || (member.serving && copies == 0 && !is_hopeless)) continue;
    member.line->send_last(wire::message_of(wire::DismissT{}));
    return remove(MemberId{id}, "left", "it has drained");
  }
  while (is_hopeless && !health().ready && !requests_.empty()) end(requests_.begin()->first, health().detail);
}

Health EmbeddingHost::health() const {
  if (std::ranges::any_of(roster_.members(),
                          [](const auto& entry) { return entry.second.serving.has_value(); }))
    return {true};
  if (has_copy()) return {false, "a worker is loading the model"};
  return {false, std::format("no worker has the {} that the model needs",
                             format_bytes(static_cast<double>(terms_.memory_bytes)))};
}

Json EmbeddingHost::describe() const {
  const Health now = health();
  Json nodes = Json::array();
  for (const auto& [id, member] : roster_.members())
    nodes.emplace_back(describe_member(member))["unreachable"] = Json::array();
  const auto waiting = std::ranges::count_if(requests_, [](const auto& entry) {
    return entry.second.unsent.size() == entry.second.embedding.passages.size();
  });
  return {{"model_hash", listing_->hash},
          {"state", now.ready                  ? "serving"
                    : has_copy()               ? "loading"
                    : roster_.events().empty() ? "waiting"
                                               : "unavailable"},
          {"detail", now.detail},
          {"layers", terms_.layers},
          {"context", terms_.context},
          {"requests", {{"running", std::ssize(requests_) - waiting}, {"waiting", waiting}, {"resumed", 0}}},
          {"nodes", std::move(nodes)},
          {"links", Json::array()},
          {"events", describe_events(roster_)}};
}

}  // namespace millrace::coordinator
