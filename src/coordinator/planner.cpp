#include "coordinator/planner.h"

#include <list>

#include "base/text.h"
#include "coordinator/tenant.h"
#include "plan/division.h"

namespace millrace::coordinator {
namespace {

using Verdict = ModelTarget::Verdict;
using Targets = std::map<ModelId, ModelTarget>;

// To fit beside other models, a model that has not been served yet may have its context cut to this share of
// its best.
constexpr double kLeastShareOfContext = 0.25;

// Makes one Target from a Situation, as plan_target() describes.
class Planner {
 public:
  Planner(const Situation& situation, const Searches& searches) : situation_(situation), searches_(searches) {
    std::vector<const ModelSpec*> specs;
    specs.reserve(situation.models.size());
    for (const auto& [id, model] : situation.models) specs.push_back(model.spec.get());
    all_ = plannable_memory(cluster_, specs);
    for (const auto& [id, model] : situation.models) enlist(id);
    // A draft model has its worker to itself, so it never gives way. Of the rest, busy models come first.
    // Among equals, those that are loaded stay, and then those that were used last.
    const auto rank = [&](const Tenant& tenant) {
      return std::tuple(tenant.spec->drafting.has_value(), tenant.demand->urgency,
                        tenant.is_settled || tenant.awaits_machine, tenant.demand->last_used_s);
    };
    tenants_.sort([&](const Tenant& a, const Tenant& b) { return rank(a) > rank(b); });
  }

  Target run() && {
    if (!situation_.review.redivides && place([](const Tenant& tenant) { return !tenant.is_settled; })) {
      for (Tenant& tenant : tenants_) review(tenant);
    } else {
      while (!place([](const Tenant&) { return true; })) give_ground();
    }
    for (Tenant& tenant : tenants_) result_[tenant.id] = std::move(tenant.target);
    return {std::move(result_), cluster_.newest_stage};
  }

 private:
  void enlist(ModelId id) {
    Tenant tenant(situation_, searches_, id);
    const ModelTarget& previous = situation_.previous.models.at(id);
    const bool sleeps_on = previous.verdict == Verdict::kAsleep &&
                           tenant.demand->urgency == Demand::Urgency::kIdle && !situation_.review.redivides;
    if (const std::string absent = absent_from_forced_layout(tenant); !absent.empty()) {
      result_[id] = {Verdict::kPending, "waiting for the workers that --plan names: " + absent};
    } else if (sleeps_on) {
      result_[id] = previous;
    } else if (!tenant.awaits_machine && !tenant.survey(all_)) {
      result_[id] = std::move(tenant.target);
    } else {
      tenants_.push_back(std::move(tenant));
    }
  }

  // Returns the workers that --plan names and that are not ready. Only a model that has never been served
  // waits for them. Later, the planner takes over if the forced layout no longer covers the model.
  [[nodiscard]] std::string absent_from_forced_layout(const Tenant& tenant) const {
    std::vector<std::string> absent;
    for (const auto& [name, placement] : tenant.spec->forced) {
      const auto is_it = [&](const auto& entry) {
        return lower(entry.second.name) == name && cluster_.is_measured(entry.second, tenant.id);
      };
      if (tenant.demand->announced_context == 0 && std::ranges::none_of(cluster_.workers, is_it))
        absent.push_back(name);
    }
    return join(absent, ", ");
  }

  void reserve(const std::vector<StageSpec>& stages, Budget& free) const {
    for (const StageSpec& stage : stages) {
      for (const Member& member : stage.members)
        free.at(member.worker) -= charge_for(cluster_.workers.at(member.worker), member);
    }
  }

  // Plans the chosen models in the memory that the others leave. False, changing nothing, if they do not fit.
  bool place(const std::function<bool(const Tenant&)>& is_chosen) {
    Budget free = all_;
    std::map<WorkerId, int> neighbours;  // How many language models stay on each worker.
    std::vector<const Tenant*> unsplit;
    std::vector<const Tenant*> language;
    for (const Tenant& tenant : tenants_) {
      if (is_chosen(tenant) && !tenant.awaits_machine) {
        (tenant.spec->whole ? unsplit : language).push_back(&tenant);
        continue;
      }
      reserve(tenant.target.stages, free);
      for (const StageSpec& stage : tenant.target.stages) {
        for (const Member& member : stage.members) neighbours[member.worker] += tenant.spec->whole ? 0 : 1;
      }
    }
    // The stages that stay can overfill a worker: memory that is kept while a machine is absent may already
    // have been promised to another model.
    if (std::ranges::any_of(free, [](const auto& entry) { return entry.second.is_short(); })) return false;
    Targets planned;
    for (const Tenant* tenant : unsplit) {
      planned[tenant->id] = place_copies(*tenant, language, free);
      if (planned[tenant->id].stages.empty()) return false;
    }
    if (!place_language(language, neighbours, free, planned)) return false;
    adopt(planned, free);
    return true;
  }

  bool place_language(std::vector<const Tenant*> tenants, std::map<WorkerId, int>& neighbours, Budget& free,
                      Targets& planned) {
    const auto plan_on = [&](const Tenant& tenant, const Share& share) {
      ModelTarget& target = planned[tenant.id] = tenant.plan(share, least_context_of(tenant));
      for (const auto& [worker, time] : share.time)
        target.allotments[worker] = {
            time, static_cast<std::uint64_t>(std::max<std::int64_t>(0, share.memory.at(worker).device))};
      reserve(target.stages, free);
      if (target.stages.empty()) unplannable_ = tenant.id;
      return !target.stages.empty();
    };
    // A model with a forced layout names its own machines, so it gets an equal part of every worker's memory
    // before the rest is divided.
    std::ranges::stable_partition(tenants, [](const Tenant* tenant) { return tenant->spec->forced.empty(); });
    for (; !tenants.empty() && !tenants.back()->spec->forced.empty(); tenants.pop_back()) {
      Share share{free};
      for (auto& [worker, memory] : share.memory)
        memory = {memory.device / std::ssize(tenants), memory.host / std::ssize(tenants)};
      if (!plan_on(*tenants.back(), share)) return false;
    }
    const std::vector<Share> shares = divide(tenants, neighbours, free);
    for (std::size_t i = 0; i < tenants.size(); ++i) {
      if (!tenants[i]->fits(shares[i], tenants[i]->required_context)) return false;
    }
    for (std::size_t i = 0; i < tenants.size(); ++i) {
      if (!plan_on(*tenants[i], shares[i])) return false;
    }
    return true;
  }

  // Before a context has been announced, a shorter one may still be chosen for its speed.
  static int least_context_of(const Tenant& tenant) {
    return tenant.demand->announced_context > 0 ? tenant.required_context : 0;
  }

  [[nodiscard]] std::vector<Share> divide(const std::vector<const Tenant*>& tenants,
                                          std::map<WorkerId, int>& neighbours, const Budget& free) const {
    const auto working_bytes = [&](WorkerId worker) {
      return charge_for(cluster_.workers.at(worker), {}).device;
    };
    std::vector<std::uint64_t> memory;
    for (const auto& [worker, bytes] : free)
      memory.push_back(std::max<std::int64_t>(0, bytes.device - std::ssize(tenants) * working_bytes(worker)));
    std::vector<std::vector<plan::Allotment>> division(tenants.size());
    if (tenants.size() > 1) {
      std::vector<plan::Need> needs;
      needs.reserve(tenants.size());
      for (const Tenant* tenant : tenants) needs.push_back(tenant->need(all_));
      division = plan::divide(memory, needs, searches_.refines);
    }
    std::vector<Share> shares;
    for (const std::vector<plan::Allotment>& own : division) {
      Share& share = shares.emplace_back();
      for (std::size_t i = 0; const auto& [worker, bytes] : free) {
        const plan::Allotment part = own.empty() ? plan::Allotment{1, memory[i]} : own[i];
        share.memory[worker] = {static_cast<std::int64_t>(part.memory_bytes) + working_bytes(worker),
                                bytes.host};
        share.time[worker] = part.time / (1 + neighbours[worker]);
        ++i;
      }
    }
    return shares;
  }

  // Places the copies of a model that is never split. Existing copies stay, and a new copy goes to the worker
  // with the most unused memory. Only the first copy may take memory that the models in `language` hold now.
  ModelTarget place_copies(const Tenant& tenant, const std::vector<const Tenant*>& language,
                           Budget& free) const {
    ModelTarget target{Verdict::kPlaced};
    std::map<WorkerId, StageSpec> candidates;
    for (const WorkerId worker : tenant.workers) {
      target.left_out[worker] = "another worker holds the model";
      if (cluster_.workers.at(worker).join.timed) continue;
      StageSpec& copy = candidates[worker] = *tenant.spec->whole;
      copy.model = tenant.id;
      copy.members[0].worker = worker;
    }
    for (const Stage* held : cluster_.live_stages_of(tenant.id)) {
      if (candidates.contains(held->leader())) candidates[held->leader()] = *held;
    }
    Budget unused = free;
    for (const Tenant* other : language) {
      for (const Stage* held : cluster_.live_stages_of(other->id)) {
        if (held->takes_memory) reserve({*held}, unused);
      }
    }
    std::vector<StageSpec> order;
    order.reserve(candidates.size());
    for (const auto& [worker, copy] : candidates) order.push_back(copy);
    std::ranges::stable_sort(order, std::greater{}, [&](const StageSpec& copy) {
      return std::pair(copy.id != 0, unused.at(copy.leader()).device);
    });
    for (const StageSpec& copy : order) {
      const Memory& room = (target.stages.empty() ? free : unused).at(copy.leader());
      const bool fits = !(room - charge_for(cluster_.workers.at(copy.leader()), copy.members[0])).is_short();
      if (fits && std::ssize(target.stages) < tenant.demand->copies) target.stages.push_back(copy);
    }
    reserve(target.stages, free);
    return target;
  }

  // A stage that is already held stays exactly as it is, with its KV, unless others need some of its memory.
  void adopt(Targets& planned, Budget& free) {
    for (Tenant& tenant : tenants_) {
      if (!planned.contains(tenant.id)) continue;
      tenant.target = std::move(planned[tenant.id]);
      for (StageSpec& stage : tenant.target.stages) {
        if (stage.id == 0) continue;
        StageSpec held = cluster_.stages.at(stage.id);
        held.pipeline = stage.pipeline;
        Budget left = free;
        for (const Member& member : stage.members) {
          const Worker& worker = cluster_.workers.at(member.worker);
          left.at(worker.id) -= charge_for(worker, *held.member(worker.id)) - charge_for(worker, member);
        }
        if (std::ranges::any_of(stage.members,
                                [&](const Member& member) { return left.at(member.worker).is_short(); }))
          continue;
        stage = held;
        free = std::move(left);
      }
    }
  }

  // Looks for a better layout in the model's own memory and what is free. If there is none, the target
  // stands.
  void review(Tenant& tenant) {
    if (!tenant.is_settled || tenant.spec->whole || !situation_.review.models.contains(tenant.id)) return;
    Share share{all_};
    for (const Tenant& other : tenants_) {
      if (&other == &tenant) continue;
      reserve(other.target.stages, share.memory);
      for (const auto& [worker, part] : tenant.target.allotments) {
        if (!other.spec->whole) share.time[worker] = part.time;
      }
    }
    Targets planned{{tenant.id, tenant.plan(share, least_context_of(tenant))}};
    ModelTarget& target = planned[tenant.id];
    const bool has_lost_its_links =
        tenant.demand->usable_context == 0 && tenant.demand->announced_context > 0;
    if (target.stages.empty() && !has_lost_its_links) return;
    target.allotments = tenant.target.allotments;
    reserve(target.stages, share.memory);
    adopt(planned, share.memory);
  }

  // Called when the models did not all fit. Takes one step to ask for less: shortens a context, or puts a
  // model to sleep.
  void give_ground() {
    if (const ModelId id = std::exchange(unplannable_, 0); id != 0 && settle_unplannable(id)) return;
    const auto is_new = [](const Tenant& tenant) { return tenant.demand->announced_context == 0; };
    if (shorten_context([&](const Tenant& tenant) { return is_new(tenant) ? kLeastShareOfContext : 1; }))
      return;
    // Rather than keep a busy model waiting, those that need a plan take whatever context there is room for.
    const bool is_last_busy = tenants_.back().demand->urgency != Demand::Urgency::kIdle;
    if (is_last_busy && shorten_context([](const Tenant& tenant) { return tenant.is_settled ? 1 : 0; }))
      return;
    result_[tenants_.back().id] = {
        Verdict::kAsleep,
        "other models have the memory; it is loaded when it is asked for, and they are idle"};
    result_[tenants_.back().id].is_awaited = is_last_busy;
    tenants_.pop_back();
    for (Tenant& tenant : tenants_) {
      if (!tenant.is_settled && !tenant.awaits_machine) tenant.survey(all_);
    }
  }

  // Handles a model that had enough memory but got no plan, as when links are missing, by planning it alone
  // on all workers. Returns true if that gave up on the model or lowered its required context, and false if
  // only its share of the workers was at fault.
  bool settle_unplannable(ModelId id) {
    const auto tenant = std::ranges::find(tenants_, id, &Tenant::id);
    ModelTarget alone = tenant->plan({all_}, 0);
    if (alone.stages.empty()) {
      result_[id] = std::move(alone);
      tenants_.erase(tenant);
      return true;
    }
    const int context = alone.context_tokens();
    tenant->best_context = std::min(tenant->best_context, context);
    return std::exchange(tenant->required_context, std::min(tenant->required_context, context)) > context;
  }

  // Shortens one model's required context by a step, and returns false if none can be shortened. It picks the
  // longest context that stays at or above `least_share` of its model's best. A model that has been served
  // keeps room for its open requests, or two models could each hold memory that the other needs to finish.
  bool shorten_context(const std::function<double(const Tenant&)>& least_share) {
    Tenant* longest = nullptr;
    int shorter = 0;
    for (Tenant& tenant : tenants_) {
      const std::vector<int> contexts = tenant.allowed_contexts();
      const auto next =
          std::ranges::find_if(contexts, [&](int tokens) { return tokens < tenant.required_context; });
      if (next == contexts.end() || *next <= shorter || *next < least_share(tenant) * tenant.best_context)
        continue;
      if (tenant.demand->announced_context > 0 && *next <= tenant.demand->longest_request_tokens) continue;
      longest = &tenant;
      shorter = *next;
    }
    if (longest != nullptr) longest->required_context = shorter;
    return longest != nullptr;
  }

  const Situation& situation_;
  const Cluster& cluster_ = situation_.cluster;
  const Searches& searches_;
  Budget all_;
  std::list<Tenant> tenants_;  // The models that are to be in memory. The last one gives way first.
  Targets result_;
  // The model for which the last search found no plan, if that is why place() failed.
  ModelId unplannable_ = 0;
};

}  // namespace

Target plan_target(const Situation& situation, const Searches& searches) {
  return Planner(situation, searches).run();
}

}  // namespace millrace::coordinator
