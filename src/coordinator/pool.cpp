#include "coordinator/pool.h"

#include "base/log.h"

namespace millrace::coordinator {
namespace {

constexpr double kDivisionIntervalS = 30;  // For demand that has shifted.

}  // namespace

template <typename Host>
std::vector<Host*> Pool::hosts() const {
  std::vector<Host*> found;
  for (const Entry& entry : entries_) {
    if (auto* host = dynamic_cast<Host*>(entry.host.get())) found.push_back(host);
  }
  return found;
}

LanguageHost& Pool::add(const std::string& name, std::shared_ptr<const Listing> listing, Options options,
                        std::shared_ptr<Drafter> drafter) {
  return dynamic_cast<LanguageHost&>(
      enlist(name, std::make_unique<LanguageHost>(environment_, std::move(listing), std::move(options),
                                                  std::move(drafter))));
}

EmbeddingHost& Pool::add(const std::string& name, std::shared_ptr<const Listing> listing,
                         EmbeddingHost::Terms terms) {
  return dynamic_cast<EmbeddingHost&>(
      enlist(name, std::make_unique<EmbeddingHost>(environment_, std::move(listing), terms)));
}

ModelHost& Pool::enlist(std::string name, std::unique_ptr<ModelHost> host) {
  // A namesake may still be finishing its replies.
  while (std::ranges::count(entries_, name, &Entry::name) > 0) name += '+';
  entries_.push_back({++last_number_, std::move(name), std::move(host)});
  announce_models();
  return *entries_.back().host;
}

void Pool::remove(const ServedModel& model) {
  const auto entry =
      std::ranges::find_if(entries_, [&](const Entry& one) { return one.host.get() == &model; });
  const std::unique_ptr<ModelHost> host = std::move(entry->host);
  entries_.erase(entry);
  for (const auto& [id, member] : host->roster().members()) member.line->send_last(wire::message_of(names()));
  announce_models();
}

wire::ModelsT Pool::names() const {
  wire::ModelsT models;
  for (const Entry& entry : entries_) models.names.push_back(entry.name);
  return models;
}

void Pool::announce_models() const {
  for (const Entry& entry : entries_) {
    for (const auto& [id, member] : entry.host->roster().members()) member.send(names());
  }
}

std::optional<Pool::Seat> Pool::join(std::unique_ptr<Line> line, wire::JoinT join) {
  const auto entry = join.model.empty() || join.protocol != wire::kProtocol
                         ? entries_.begin()
                         : std::ranges::find(entries_, join.model, &Entry::name);
  if (entry == entries_.end()) {
    line->send_last(wire::message_of(names()));
    return std::nullopt;
  }
  ModelHost& host = *entry->host;
  if (const Member* earlier = host.roster().find_instance(join.instance))
    host.remove(earlier->id, "lost", "it has connected again");
  // A worker that was given a suffix keeps it for every model.
  for (const Entry& other : entries_) {
    if (const Member* known = other.host->roster().find_instance(join.instance)) join.name = known->name;
  }
  Member* member = host.roster().admit(std::move(line), std::move(join));
  if (member == nullptr) return std::nullopt;
  member->awaits_allotment = entries_.size() > 1;
  wire::WelcomeT welcome = host.welcome();
  welcome.name = member->name;
  welcome.model = entry->name;
  member->send(std::move(welcome));
  member->send(names());
  return Seat{entry->number, member->id};
}

ModelHost& Pool::host_of(Seat seat) const {
  return *std::ranges::find(entries_, seat.model, &Entry::number)->host;
}

void Pool::receive(Seat seat, wire::Message& message) {
  ModelHost& host = host_of(seat);
  host.handle(host.roster().members().at(seat.member), message);
}

void Pool::lose(Seat seat, const std::string& cause) { host_of(seat).remove(seat.member, "lost", cause); }

void Pool::tick() {
  place_embedders();
  review_division();
  for (const Entry& entry : entries_) entry.host->tick();
}

std::map<Pool::Instance, std::uint64_t> Pool::embedding_bytes() const {
  std::map<Instance, std::uint64_t> bytes;
  for (EmbeddingHost* host : hosts<EmbeddingHost>()) {
    for (const auto& [id, member] : host->roster().members()) {
      if (member.serving || member.next) bytes[member.join.instance] += host->memory_bytes();
    }
  }
  return bytes;
}

// A copy goes where the most memory is free. Only the first may take any from a language model.
void Pool::place_embedders() const {
  for (EmbeddingHost* host : hosts<EmbeddingHost>()) {
    if (!host->wants_a_copy()) continue;
    std::map<Instance, std::uint64_t> reserved = embedding_bytes();
    std::map<Instance, std::uint64_t> taken = reserved;
    for (LanguageHost* other : hosts<LanguageHost>()) {
      for (const auto& [id, member] : other->roster().members())
        taken[member.join.instance] +=
            member.next.value_or(member.serving.value_or(HeldStage{})).device_bytes;
    }
    const bool has_copy = std::ranges::any_of(host->roster().members(), [](const auto& entry) {
      return entry.second.serving && !entry.second.draining;
    });
    Member* best = nullptr;
    const auto free_bytes = [&](const Member& member) {
      return static_cast<double>(member.join.memory_bytes) - static_cast<double>(taken[member.join.instance]);
    };
    for (auto& [id, member] : host->roster().members()) {
      const bool fits = (has_copy ? taken : reserved)[member.join.instance] + host->memory_bytes() <=
                        member.join.memory_bytes;
      if (member.serving || member.next || member.draining || member.join.timed || !fits) continue;
      if (best == nullptr || free_bytes(member) > free_bytes(*best)) best = &member;
    }
    if (best != nullptr) host->place_copy(*best);
  }
}

void Pool::review_division() {
  std::set<std::pair<std::uint64_t, MemberId>> seats;
  bool is_measuring = false;
  for (const Entry& entry : entries_) {
    if (dynamic_cast<LanguageHost*>(entry.host.get()) == nullptr) continue;
    is_measuring |= entry.host->roster().is_measuring();
    for (const auto& [id, member] : entry.host->roster().members()) {
      if (member.is_measured() && !member.draining) seats.emplace(entry.number, id);
    }
  }
  const std::map<Instance, std::uint64_t> reserves = embedding_bytes();
  const bool is_urgent = !std::ranges::includes(seats, divided_seats_) || reserves != divided_reserves_;
  const bool is_due = seats != divided_seats_ || environment_.now_s() > divided_s_ + kDivisionIntervalS;
  if (!is_urgent && (!is_due || is_measuring)) return;
  divided_seats_ = std::move(seats);
  divided_reserves_ = reserves;
  divided_s_ = environment_.now_s();
  divide(reserves);
}

void Pool::divide(const std::map<Instance, std::uint64_t>& reserved) const {
  const std::vector<LanguageHost*> models = hosts<LanguageHost>();
  const auto allot = [](Member& member, std::optional<plan::Allotment> allotment) {
    const bool was_waiting = std::exchange(member.awaits_allotment, false);
    return std::exchange(member.allotment, allotment) != allotment || was_waiting;
  };
  if (models.empty() || entries_.size() == 1) {
    for (LanguageHost* model : models) {
      int changes = 0;
      for (auto& [id, member] : model->roster().members()) changes += allot(member, std::nullopt) ? 1 : 0;
      if (changes > 0) model->deployment().allotments_changed();
    }
    return;
  }

  std::vector<ClusterView> views;
  std::map<Instance, std::size_t> places;
  std::vector<std::uint64_t> memory;
  for (LanguageHost* model : models) {
    const ClusterView& view = views.emplace_back(model->deployment().view_for_division());
    for (int machine = 0; machine < view.problem.cluster.size(); ++machine) {
      const wire::JoinT& join = model->roster().members().at(view.members[machine]).join;
      const Instance instance = join.instance;
      if (!places.try_emplace(instance, memory.size()).second) continue;
      const std::uint64_t bytes = view.problem.cluster.machine(machine).memory_bytes;
      // A GPU's offer allows for the working memory of only one stage.
      const std::uint64_t taken = (models.size() - 1) * join.working_bytes +
                                  (reserved.contains(instance) ? reserved.at(instance) : 0);
      memory.push_back(bytes - std::min(bytes, taken));
    }
  }
  std::vector<plan::Need> needs;
  for (std::size_t m = 0; m < models.size(); ++m) {
    plan::Need& need = needs.emplace_back(plan::need_of(views[m].problem));
    const auto batch_s = std::exchange(need.batch_s, std::vector<cluster::Curve>(memory.size()));
    const plan::Workload& workload = views[m].problem.workload;
    need.demand = models[m]->demand() / (1 + workload.prompt_tokens / workload.output_tokens);
    need.current.resize(memory.size());
    for (std::size_t machine = 0; machine < batch_s.size(); ++machine) {
      const Member& member = models[m]->roster().members().at(views[m].members[machine]);
      need.batch_s[places.at(member.join.instance)] = batch_s[machine];
      need.current[places.at(member.join.instance)] = member.allotment.value_or(plan::Allotment{});
    }
  }
  const std::vector<std::vector<plan::Allotment>> division = plan::divide(memory, needs);
  for (std::size_t m = 0; m < models.size(); ++m) {
    int changes = 0;
    for (const MemberId id : views[m].members) {
      Member& member = models[m]->roster().members().at(id);
      log::debug("model {} needs {} B, and gets {} B of the {} B of {}", m, needs[m].least_bytes,
                 division[m][places.at(member.join.instance)].memory_bytes,
                 memory[places.at(member.join.instance)], member.join.name);
      changes += allot(member, division[m][places.at(member.join.instance)]) ? 1 : 0;
    }
    if (changes > 0) models[m]->deployment().allotments_changed();
  }
}

}  // namespace millrace::coordinator
