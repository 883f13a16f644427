#include "coordinator/requests.h"

#include <climits>

#include "base/error.h"
#include "base/random.h"
#include "coordinator/passes.h"
#include "sample/sampler.h"

namespace millrace::coordinator {
namespace {

// `logprobs` holds the chosen token first, and then its alternatives.
sample::Choice choice_of(std::span<const wire::Weighted> logprobs) {
  sample::Choice choice{logprobs[0].token(), logprobs[0].value()};
  for (const wire::Weighted& other : logprobs.subspan(1))
    choice.alternatives.push_back({other.token(), other.value()});
  return choice;
}

}  // namespace

Requests::Requests(const PoolContext& pool, ModelId model, const ModelSpec& spec, DraftModel* draft_model,
                   std::function<double()> wait_clock)
    : tasks_(pool.executor),
      cluster_(pool.cluster),
      stores_(pool.stores),
      model_(model),
      wait_clock_(std::move(wait_clock)),
      queue_(spec.options.max_requests),
      vocabulary_(spec.listing->shape.vocabulary),
      scheduler_(spec.options.scheduling, {&pool.stores.catalog(), pool.options.secret + spec.kv_identity()}),
      draft_model_(draft_model) {}

std::optional<GenerationId> Requests::submit(Generation generation) {
  const Turn& turn = generation.turn;
  if (!queue_.has_room(turn)) return std::nullopt;
  const std::uint32_t user = user_numbers_.try_emplace(turn.user, user_numbers_.size()).first->second;
  const GenerationId id = next_id_++;
  schedule::Submit submit{.request = id,
                          .prompt = generation.prompt,
                          .max_tokens = generation.max_tokens,
                          .stop_tokens = generation.stop_tokens,
                          .lockstep = generation.constraint && !generation.screen,
                          .cache_group = generation.cache_group,
                          .claim = {user, turn.priority, turn.is_batch},
                          .screen = generation.screen,
                          .system_tokens = generation.system_tokens};
  queue_.add(turn, std::ssize(generation.prompt));
  const auto& active = active_[id] = std::make_shared<Active>(std::move(generation), wait_clock_());
  if (submit.lockstep) active->constraint = active->generation.constraint;
  if (active->generation.on_prompt) active->prompt_scores.resize(submit.prompt.size() - 1);
  // A prompt that is too long for the context ends at once. The actions are posted, because callbacks must
  // not run inside submit().
  if (std::vector<schedule::Action> actions = scheduler_.step(std::move(submit)); !actions.empty())
    tasks_.post([this, actions = std::move(actions)] { perform(actions); });
  routes_changed_ = true;
  dispatch_soon();
  return id;
}

int Requests::cached_tokens(GenerationId id) const {
  const auto found = active_.find(id);
  const bool is_known = found != active_.end() && found->second->emitted > 0;
  return is_known ? found->second->cached_tokens : scheduler_.cached_tokens(id);
}

Outcome Requests::cancel(GenerationId id) {
  const auto node = active_.extract(id);
  if (!node) return {};
  queue_.remove(node.mapped()->generation.turn, std::ssize(node.mapped()->generation.prompt));
  Outcome outcome{.route = names(scheduler_.route(id).get())};
  step(schedule::Cancel{id});
  return outcome;
}

void Requests::fail(GenerationId id, const std::string& cause, Ending ending) {
  if (!active_.contains(id)) return;
  const auto active = active_.at(id);
  cancel(id);
  active->generation.on_end({.ending = ending, .message = cause});
}

std::vector<Requests::Blocked> Requests::find_blocked(int usable_context) {
  std::vector<Blocked> blocked;
  for (const auto& [id, active] : active_) {
    if (std::ssize(active->generation.prompt) + active->emitted < usable_context) {
      active->could_run_s = wait_clock_();
    } else {
      blocked.push_back({id, active->could_run_s, active->generation.turn.is_batch});
    }
  }
  return blocked;
}

void Requests::add_demand(Demand& demand) const {
  demand.workload = workload_;
  demand.shortest_request_tokens = active_.empty() ? 0 : INT_MAX;
  for (const auto& [id, active] : active_) {
    const Generation& generation = active->generation;
    demand.urgency = std::max(demand.urgency,
                              generation.turn.is_batch ? Demand::Urgency::kBatch : Demand::Urgency::kAwaited);
    const int length = static_cast<int>(generation.prompt.size()) + active->emitted;
    demand.shortest_request_tokens = std::min(demand.shortest_request_tokens, length);
    demand.longest_request_tokens = std::max(demand.longest_request_tokens, length);
  }
}

void Requests::step(schedule::Event event) {
  perform(scheduler_.step(std::move(event)));
  routes_changed_ = true;
  dispatch_soon();
}

// A constrained request's next token mask is computed on another thread. The scheduler gets that request's
// result only afterwards, as if the result had come over a slow link.
void Requests::receive(wire::ResultsT& results) {
  const auto unknown = [&](Token token) { return token < 0 || token >= vocabulary_; };
  std::vector<std::pair<std::shared_ptr<Constraint>, wire::ResultT>> constrained;
  for (const auto& result : results.results) {
    if (std::ranges::any_of(result->tokens, unknown) ||
        std::ranges::any_of(result->logprobs, unknown, &wire::Weighted::token) ||
        std::ranges::any_of(result->guesses, unknown, &wire::Weighted::token) ||
        std::ranges::any_of(result->prompt_logprobs, unknown, &wire::Weighted::token)) {
      throw Error("it sampled a token that is not in the vocabulary");
    }
    const auto active = active_.find(result->request);
    if (active != active_.end() && active->second->constraint &&
        active->second->sequence == result->sequence && !result->tokens.empty()) {
      constrained.emplace_back(active->second->constraint, std::move(*result));
    } else {
      take(*result);
    }
  }
  dispatch();
  if (constrained.empty()) return;
  tasks_.offload(kMaskLane, [this, constrained = std::move(constrained)] {
    for (const auto& [constraint, result] : constrained) constraint->prepare(result.tokens[0]);
    return [this, constrained] {
      for (const auto& [constraint, result] : constrained) take(result);
      dispatch();
    };
  });
}

void Requests::take(const wire::ResultT& result) {
  if (const auto found = active_.find(result.request); found != active_.end()) {
    Active& active = *found->second;
    active.could_run_s = wait_clock_();
    // The count is saved now, because the scheduler forgets a request in the step that brings its last token.
    if (active.emitted == 0) active.cached_tokens = scheduler_.cached_tokens(result.request);
    const std::size_t stride = 1 + std::clamp(active.generation.sampling.logprobs, 0, vocabulary_);
    const std::size_t rows = result.position < 0 ? 0 : result.prompt_logprobs.size() / stride;
    for (std::size_t row = 0; row < rows && result.position + row < active.prompt_scores.size(); ++row) {
      active.prompt_scores[result.position + row] =
          choice_of(std::span(result.prompt_logprobs).subspan(row * stride, stride));
    }
  }
  perform(scheduler_.step(pass_done_in(result)), &result);
}

void Requests::dispatch_soon() {
  if (std::exchange(dispatch_posted_, true)) return;
  tasks_.post([this] {
    dispatch_posted_ = false;
    dispatch();
  });
}

void Requests::dispatch() {
  perform(scheduler_.dispatch());
  send_releases();
  if (std::exchange(routes_changed_, false)) send_occupancy();
}

void Requests::perform(std::vector<schedule::Action> actions, const wire::ResultT* result) {
  const Overloaded act{[&](schedule::Dispatch& dispatch) { send(dispatch); },
                       [&](const schedule::Draft& draft) { order(draft); },
                       [&](const schedule::Emit& token) { emit(token, *result); },
                       [&](const schedule::Redraw& again) { redraw(again); },
                       [&](const schedule::Finish& end) { finish(end); },
                       [&](const schedule::Save& last) { save(last); },
                       [&](const schedule::Restore& stored) { restore(stored); },
                       [&](const schedule::Keep& keep) { stores_.keep(model_, keep.names); },
                       [&](const schedule::Release& release) {
                         for (const schedule::Hop& hop : *release.route) {
                           releases_[hop.stage].sequences.emplace_back(hop.stage, release.sequence,
                                                                       release.abandoned);
                         }
                       }};
  for (schedule::Action& action : actions) std::visit(act, action);
}

void Requests::send_releases() {
  for (auto& [stage, release] : std::exchange(releases_, {}))
    cluster_.send_to_stage(stage, std::move(release));
}

void Requests::send_occupancy() {
  for (auto& [id, stage] : cluster_.stages) {
    if (stage.model != model_ || !stage.is_live() || !cluster_.workers.at(stage.leader()).join.harvests)
      continue;
    const bool has_requests = scheduler_.use(id).running > 0;
    if (has_requests != std::exchange(stage.has_requests, has_requests))
      cluster_.send_to_stage(id, wire::OccupancyT{.stage = id, .has_requests = has_requests});
  }
}

void Requests::send(schedule::Dispatch& dispatch) {
  send_releases();  // Releases go first, since the batch may need the KV blocks that they free.
  wire::BatchT batch = batch_for(dispatch);
  for (std::size_t i = 0; i < batch.passes.size(); ++i) {
    wire::PassT& pass = *batch.passes[i];
    const auto found = active_.find(dispatch.passes[i].request);
    if (found == active_.end()) continue;
    Active& active = *found->second;
    active.sequence = pass.sequence;
    if (pass.opening) add_sampling(active, *pass.opening);
    if (pass.samples && active.constraint) pass.allowed = active.constraint->allowed();
  }
  cluster_.send_to_stage(dispatch.stage, std::move(batch));
}

void Requests::save(const schedule::Save& save) {
  for (const schedule::Hop& hop : *save.route) {
    cluster_.send_to_stage(hop.stage, wire::SaveT{.stage = hop.stage,
                                                  .sequence = save.sequence,
                                                  .segments = wire::message_for(save.segments)});
  }
}

void Requests::restore(const schedule::Restore& restore) {
  send_releases();  // The sequence may need the KV blocks that they free.
  const std::span<const Token> tokens = scheduler_.tokens(restore.request);
  // The request may have ended, or started again, since the action was made. Its Release then follows.
  if (tokens.empty()) return;
  for (const schedule::Hop& hop : *restore.route) {
    const Stage* stage = cluster_.live_stage(hop.stage);
    if (stage == nullptr) continue;
    wire::RestoreT order;
    order.stage = hop.stage;
    order.sequence = restore.sequence;
    order.tokens.assign(tokens.begin(), tokens.begin() + restore.segments.back().end);
    for (const Segment& segment : restore.segments)
      order.wanted.push_back(stores_.directions(segment, {hop.layer, stage->layers.end}, stage->leader()));
    cluster_.send_to_stage(hop.stage, std::move(order));
  }
}

void Requests::order(const schedule::Draft& draft) {
  const auto found = active_.find(draft.request);
  if (found == active_.end()) return;
  const Active& active = *found->second;
  const auto tokens = scheduler_.tokens(draft.request);
  wire::DraftT order;
  order.request = draft.request;
  order.order = draft.order;
  order.tokens.assign(tokens.begin(), tokens.end());
  order.tokens.insert(order.tokens.end(), draft.guessed.begin(), draft.guessed.end());
  order.certain = static_cast<int>(tokens.size());
  order.count = draft.count;
  order.sampling = std::make_unique<wire::OpeningT>();
  add_sampling(active, *order.sampling);
  order.is_cached = active.generation.cache_group.has_value();
  order.cache_group = active.generation.cache_group.value_or("");
  draft_model_->order(std::move(order), [this](schedule::Drafted drafted) {
    perform(scheduler_.step(std::move(drafted)));
    dispatch();
  });
}

void Requests::add_sampling(const Active& active, wire::OpeningT& opening) const {
  const Generation& generation = active.generation;
  const sample::Params& sampling = generation.sampling;
  opening.temperature = sampling.temperature;
  opening.top_p = sampling.top_p;
  opening.top_k = sampling.top_k;
  opening.min_p = sampling.min_p;
  opening.presence_penalty = sampling.presence_penalty;
  opening.frequency_penalty = sampling.frequency_penalty;
  opening.repetition_penalty = sampling.repetition_penalty;
  opening.seed = sampling.seed;
  opening.logprobs = sampling.logprobs;
  for (const auto& [token, bias] : sampling.logit_bias) opening.logit_bias.emplace_back(token, bias);
  opening.stop_tokens = generation.stop_tokens;
  opening.prompt_tokens = static_cast<int>(generation.prompt.size());
  opening.is_batch = generation.turn.is_batch;
  opening.scores_prompt = generation.on_prompt && active.emitted == 0;
  if (sample::needs_history(sampling) || opening.scores_prompt) {
    const auto tokens = scheduler_.tokens(opening.request);
    opening.history.assign(tokens.begin(), tokens.end());
  }
}

void Requests::emit(const schedule::Emit& emit, const wire::ResultT& result) {
  const auto found = active_.find(emit.request);
  if (found == active_.end()) return;
  const auto active = found->second;
  ++decoded_tokens_;
  if (active->emitted++ == 0 && active->generation.on_prompt)
    active->generation.on_prompt(std::exchange(active->prompt_scores, {}));
  sample::Choice choice{.token = emit.token};
  if (const std::size_t stride = result.logprobs.size() / result.tokens.size(); stride > 0)
    choice = choice_of(std::span(result.logprobs).subspan(emit.index * stride, stride));
  try {
    if (active->constraint) active->constraint->accept(emit.token);
  } catch (const std::exception& error) {
    return fail(emit.request, error.what(), Ending::kUnfollowable);
  }
  active->generation.on_token(choice);
}

void Requests::redraw(const schedule::Redraw& redraw) {
  const auto found = active_.find(redraw.request);
  if (found == active_.end()) return;
  Active& active = *found->second;
  active.constraint = active.generation.constraint;
  active.sequence = 0;
  // The token that is drawn again must not depend on the draw that was thrown away.
  active.generation.sampling.seed = mix(active.generation.sampling.seed + 1);
  tasks_.offload(kMaskLane, [this, id = redraw.request, constraint = active.constraint]() -> wire::Task {
    try {
      constraint->take_over();
      return [this, id] { step(schedule::Resume{id}); };
    } catch (const std::exception& error) {
      return [this, id, cause = std::string(error.what())] { fail(id, cause, Ending::kUnfollowable); };
    }
  });
}

void Requests::finish(const schedule::Finish& finish) {
  routes_changed_ = true;
  if (draft_model_ != nullptr) draft_model_->cancel(finish.request);
  const auto node = active_.extract(finish.request);
  if (!node) return;
  const Active& active = *node.mapped();
  queue_.remove(active.generation.turn, std::ssize(active.generation.prompt));
  constexpr double kWeight = 1.0 / 64;
  workload_.prompt_tokens += kWeight * (static_cast<double>(active.generation.prompt.size()) -
                                        finish.cached_tokens - workload_.prompt_tokens);
  workload_.output_tokens += kWeight * (active.emitted - workload_.output_tokens);
  Outcome outcome{.route = names(finish.route.get())};
  if (finish.ending == schedule::Ending::kStopToken) outcome.ending = Ending::kStopToken;
  if (finish.ending == schedule::Ending::kOutOfContext) outcome.ending = Ending::kEndOfContext;
  active.generation.on_end(outcome);
}

std::vector<std::string> Requests::names(const schedule::Route* route) const {
  std::vector<std::string> names;
  if (route == nullptr) return names;
  for (const schedule::Hop& hop : *route) {
    if (const Stage* stage = cluster_.live_stage(hop.stage))
      names.push_back(cluster_.workers.at(stage->leader()).name);
  }
  return names;
}

}  // namespace millrace::coordinator
