#pragma once

#include <atomic>

#include "base/error.h"
#include "model/model_file.h"
#include "wire/loop.h"
#include "wire/secret.h"
#include "worker/costs.h"
#include "worker/group_roles.h"
#include "worker/premises.h"
#include "worker/weights.h"

namespace millrace::worker {

// Measures the device for one of the coordinator's models, and loads and unloads the stages that the
// coordinator assigns. Slow work runs on a thread of its own; use the class on its loop's thread only.
class Loader {
 public:
  using Reply = std::function<void(wire::Frame)>;

  Loader(Premises& premises, Compute::Account& account, Reply reply);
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
  // The same, and keeps nothing.
  void forget();

  // Null unless this is an embedding model, and it is loaded.
  [[nodiscard]] const std::shared_ptr<llama::Embedder>& embedder() const { return embedder_; }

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
    std::function<wire::Task()> load;  // Set while the weights are on disk and wait for room.
    std::uint64_t fetched_bytes = 0;
    bool needs_room = false;
    bool is_loading = false;
  };

  // Runs `work` in the background, then what it returns on the loop, unless cancel() came in between.
  void start(std::function<wire::Task(const std::atomic<bool>& cancelled)> work);
  void cancel();
  void fail(const std::string& error);

  void report_profile();
  [[nodiscard]] Errand errand_for(StageId stage, const std::atomic<bool>& cancelled) const;
  void assign_embedder(wire::AssignT assign);
  [[nodiscard]] Loaded load(const Model& model, const Weights& weights, const wire::AssignT& assign,
                            const std::shared_ptr<GroupLinks>& group) const;
  void load_if_room();
  void room_was_freed();
  [[nodiscard]] std::uint64_t held_bytes() const;
  [[nodiscard]] bool has_room() const;
  void serve(Loaded loaded);
  void follow(StageId stage, Loaded loaded);

  Premises& premises_;
  wire::Loop& loop_ = premises_.loop;
  const Options& options_ = premises_.options;
  Compute& compute_ = premises_.compute;
  Compute::Account& account_;
  Reply reply_;
  std::uint64_t memory_bytes_;
  std::uint64_t host_memory_bytes_;

  std::shared_ptr<const Model> model_;
  bool embeds_ = false;
  std::shared_ptr<llama::Embedder> embedder_;
  std::uint64_t embedder_bytes_ = 0;
  std::map<StageId, wire::AssignT> serving_;
  std::map<StageId, std::shared_ptr<Follower>> followers_;  // Those of them that another worker leads.
  std::optional<Pending> pending_;
  std::optional<Kept> kept_;
  int unloading_ = 0;
  std::shared_ptr<std::atomic<bool>> cancelled_;
  wire::Background background_;
};

}  // namespace millrace::worker
