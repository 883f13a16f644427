#pragma once

#include <atomic>

#include "base/error.h"
#include "model/model_file.h"
#include "wire/loop.h"
#include "wire/secret.h"
#include "worker/compute.h"
#include "worker/costs.h"
#include "worker/group_roles.h"
#include "worker/peers.h"
#include "worker/weights.h"

namespace millrace::worker {

// Measures the device for the coordinator's model, and loads and unloads the stages that the coordinator
// assigns. Slow work runs on a thread of its own; use the class on its loop's thread only.
class Loader {
 public:
  using Reply = std::function<void(wire::Frame)>;

  Loader(wire::Loop& loop, const Options& options, const wire::Key& key, Compute& compute, Peers& peers,
         Reply reply);
  Loader(const Loader&) = delete;
  Loader& operator=(const Loader&) = delete;
  ~Loader();

  // Fills in the memory on offer and what is still loaded.
  void introduce(wire::JoinT& join) const;

  void welcome(wire::WelcomeT welcome);
  void assign(wire::AssignT assign);
  void unload(StageId stage);
  // Stops serving, but keeps one stage's weights loaded for the next coordinator.
  void disconnect();

 private:
  struct Model {
    std::string hash;
    model::KvType kv_type;
    model::ModelFile metadata;
    int context;
    std::shared_ptr<const Costs> costs;
  };
  struct Kept {
    wire::AssignT assign;
    Loaded loaded;
  };
  struct Pending {
    wire::AssignT assign;
    std::shared_ptr<GroupLinks> group;
    std::optional<Weights> weights;
    std::uint64_t fetched_bytes = 0;
    bool needs_room = false;
  };

  // Runs `work` in the background, then what it returns on the loop, unless cancel() came in between.
  void start(std::function<wire::Task(const std::atomic<bool>& cancelled)> work);
  void cancel();
  void fail(const std::string& error);

  void report_profile();
  void load_if_room();
  [[nodiscard]] bool has_room() const;
  void serve(Loaded loaded);
  void follow(StageId stage, Loaded loaded);

  wire::Loop& loop_;
  const Options& options_;
  wire::Key key_;
  Compute& compute_;
  Peers& peers_;
  Reply reply_;
  std::uint64_t memory_bytes_;
  std::uint64_t host_memory_bytes_;

  std::shared_ptr<const Model> model_;
  std::map<StageId, wire::AssignT> serving_;
  std::map<StageId, std::shared_ptr<Follower>> followers_;  // Those of them that another worker leads.
  std::optional<Pending> pending_;
  std::optional<Kept> kept_;
  int unloading_ = 0;
  std::shared_ptr<std::atomic<bool>> cancelled_;
  wire::Background background_;
};

}  // namespace millrace::worker
