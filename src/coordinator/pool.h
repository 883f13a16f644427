#pragma once

#include <list>

#include "coordinator/embedding_host.h"
#include "coordinator/language_host.h"

namespace millrace::coordinator {

// The workers and the models that share them: a state machine, which workers' messages and tick() drive.
class Pool {
 public:
  // One worker's connection, which is for one model.
  struct Seat {
    std::uint64_t model = 0;
    MemberId member = 0;
  };

  explicit Pool(Environment& environment) : environment_(environment) {}

  // A host lives until it is removed, which must wait until it has no request.
  LanguageHost& add(const std::string& name, std::shared_ptr<const Listing> listing, Options options,
                    std::shared_ptr<Drafter> drafter);
  EmbeddingHost& add(const std::string& name, std::shared_ptr<const Listing> listing,
                     EmbeddingHost::Terms terms);
  void remove(const ServedModel& model);

  // Empty, with the worker told why, if it cannot join.
  std::optional<Seat> join(std::unique_ptr<Line> line, wire::JoinT join);
  // For a seat whose line still exists. receive() throws Error for a message that makes no sense.
  void receive(Seat seat, wire::Message& message);
  void lose(Seat seat, const std::string& cause);
  void tick();  // Every kTickS.

 private:
  struct Entry {
    std::uint64_t number;
    std::string name;  // As workers know it.
    std::unique_ptr<ModelHost> host;
  };
  using Instance = std::uint64_t;  // Of a worker, the same in every roster.

  ModelHost& enlist(std::string name, std::unique_ptr<ModelHost> host);
  [[nodiscard]] ModelHost& host_of(Seat seat) const;
  template <typename Host>
  [[nodiscard]] std::vector<Host*> hosts() const;
  [[nodiscard]] wire::ModelsT names() const;
  void announce_models() const;

  [[nodiscard]] std::map<Instance, std::uint64_t> embedding_bytes() const;
  void place_embedders() const;
  void review_division();
  void divide(const std::map<Instance, std::uint64_t>& reserved) const;

  Environment& environment_;
  std::list<Entry> entries_;
  std::uint64_t last_number_ = 0;
  // What the last division was made for.
  std::set<std::pair<std::uint64_t, MemberId>> divided_seats_;
  std::map<Instance, std::uint64_t> divided_reserves_;
  double divided_s_ = 0;
};

}  // namespace millrace::coordinator
