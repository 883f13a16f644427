#pragma once

#include "world.h"

namespace millrace::coordinator {

// Speaks a worker's side of the protocol with no model behind it. Each stage keeps its sequences' tokens, so
// a wrong route or a lost pass shows in a reply. It holds no more than its memory.
class PretendWorker {
 public:
  PretendWorker(World& world, std::string name, std::uint64_t memory_bytes);

  void kill();
  void drain();
  void cut_one_connection();
  void take_batch(const wire::BatchT& batch);

  [[nodiscard]] bool is_staying() const { return alive_ && !draining_; }
  [[nodiscard]] bool is_alive() const { return alive_; }
  [[nodiscard]] std::uint64_t memory_bytes() const { return memory_bytes_; }

 private:
  struct Connection;
  class PoolEnd;
  struct Sequence {
    std::vector<Token> tokens;
    std::uint64_t request = 0;
    std::optional<StageId> next;
  };
  struct Loaded {
    std::uint64_t bytes = 0;
    std::map<std::uint64_t, Sequence> sequences;
    std::set<std::uint64_t> abandoned;
  };
  struct Session {
    std::shared_ptr<Connection> connection;
    std::map<StageId, Loaded> stages;
    std::map<StageId, std::string> peers;
    std::map<StageId, double> arrivals_s;  // Of the latest batch sent to each.
    std::multimap<StageId, wire::BatchT> unsent;
    std::optional<wire::AssignT> pending;
    bool is_fetched = false;
    bool asked_for_room = false;
  };

  void connect(const std::string& model);
  void hang_up(const std::shared_ptr<Connection>& connection, double notice_s);
  void send(const std::shared_ptr<Connection>& connection, wire::Message message);
  void handle(const std::shared_ptr<Connection>& connection, wire::Message& message);
  void follow(const std::vector<std::string>& models);
  void load_if_room();
  void forward(Session& session);

  World& world_;
  std::string name_;
  std::uint64_t memory_bytes_;
  std::uint64_t instance_;
  double token_s_;
  bool alive_ = true;
  bool draining_ = false;
  std::map<std::string, Session> sessions_;
};

}  // namespace millrace::coordinator
