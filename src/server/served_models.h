#pragma once

#include <list>
#include <nlohmann/json.hpp>

#include "coordinator/cluster_port.h"
#include "server/open_model.h"
#include "wire/local_workers.h"

namespace millrace::server {

// Throws InputError if two of the models have a name or an alias in common.
void require_distinct_names(const std::vector<ModelSettings>& models);

// How the settings of models that are added or removed while the server runs are read and remembered.
struct Configuration {
  std::function<ModelSettings(const Json& request)> read;  // Throws InputError.
  // These two throw Error.
  std::function<void(const Json& request)> remember;
  std::function<void(const std::string& name)> forget;
};

// Joins the API's models to the pool's, and changes both while the server runs. Use it on the loop's thread.
class ServedModels final : public api::Models {
 public:
  // Each draft model's worker is added to `local_workers`.
  ServedModels(wire::Loop& loop, coordinator::ClusterPort& port, wire::LocalWorkers& local_workers,
               Configuration configuration);
  ~ServedModels() override;

  api::Model& enlist(const OpenedModel& opened);
  // Serves these models from now on. One whose settings have not changed is left alone, and one whose have
  // serves on until it has been opened anew.
  void reload(const std::vector<ModelSettings>& models);

  [[nodiscard]] const api::ModelList& list() const override { return list_; }
  void add(const Json& request, std::function<void(const std::string&)> done) override;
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
    Json request;
    std::function<void(const std::string&)> done;
    double waited_s = 0;
  };

  // Opens the model on another thread, and then calls `then` with it, or with a cause.
  void open(const ModelSettings& settings, std::function<void(const OpenedModel*, const std::string&)> then);
  api::Model& publish(const Served& served);
  void drop(const std::string& name);
  void drop_unwanted();
  bool conclude(const Addition& addition);
  void watch_additions();

  coordinator::ClusterPort& port_;
  wire::LocalWorkers& local_workers_;
  const Configuration configuration_;
  api::ModelList list_;
  std::map<std::string, Served> served_;          // By name.
  std::map<std::string, ModelSettings> opening_;  // By name. Only the latest settings of each are wanted.
  std::set<std::string> unwanted_;                // These go as soon as they are not the last.
  std::list<Addition> additions_;
  wire::Timer timer_;
  std::shared_ptr<Mailbox> mailbox_;
};

}  // namespace millrace::server
