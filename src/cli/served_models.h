#pragma once

#include <list>

#include "cli/open_model.h"
#include "coordinator/cluster_port.h"

namespace millrace::cli {

// Throws InputError if two of the models have a name or an alias in common.
void require_distinct_names(const std::vector<ModelFlags>& models);

// Joins the API's models to the pool's, and changes both while the server runs. Use it on the loop's thread.
class ServedModels final : public api::Models {
 public:
  // A model that is added later starts from the flags `defaults`. With a `config` file, such changes are
  // written to that.
  ServedModels(wire::Loop& loop, coordinator::ClusterPort& port, ModelFlags defaults, fs::path config);
  ~ServedModels() override;

  api::Model& enlist(const OpenedModel& opened);
  // Serves these models from now on. One whose settings have not changed is left alone, and one whose have
  // serves on until it has been opened anew.
  void reload(const std::vector<ModelFlags>& models, ModelFlags defaults);

  [[nodiscard]] const api::ModelList& list() const override { return list_; }
  void add(const Json& settings, std::function<void(const std::string&)> done) override;
  void remove(const api::Model& model) override;
  bool drain(const std::string& worker) override { return port_.pool().drain(worker); }
  [[nodiscard]] std::string join_command() const override;

 private:
  // A way to the loop for other threads, which may outlive it.
  struct Mailbox;
  struct Served {
    OpenedModel opened;
    std::shared_ptr<coordinator::ManagedModel> managed;  // It leaves the pool with its last owner.
  };
  // A model that has been added, whose client waits to hear whether it fits.
  struct Addition {
    std::string name;
    Json settings;
    std::function<void(const std::string&)> done;
    double waited_s = 0;
  };

  // Opens the model on another thread, and then calls `then` with it, or with a cause.
  void open(const ModelFlags& flags, std::function<void(const OpenedModel*, const std::string&)> then);
  api::Model& publish(const Served& served);
  void drop(const std::string& name);
  void drop_unwanted();
  bool conclude(const Addition& addition);
  void watch_additions();

  coordinator::ClusterPort& port_;
  ModelFlags defaults_;
  const fs::path config_;
  api::ModelList list_;
  std::map<std::string, Served> served_;       // By name.
  std::map<std::string, ModelFlags> opening_;  // By name. Only the latest flags of each are wanted.
  std::set<std::string> unwanted_;             // These go as soon as they are not the last.
  std::list<Addition> additions_;
  wire::Timer timer_;
  std::shared_ptr<Mailbox> mailbox_;
};

}  // namespace millrace::cli
