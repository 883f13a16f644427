#pragma once

#include <map>
#include <optional>

#include "cluster/cluster.h"
#include "wire/frame.h"

namespace millrace::coordinator {

// A worker keeps its id for as long as its session lasts. At the far end of a link, 0 is the coordinator.
using WorkerId = std::uint64_t;
using LinkEnds = std::pair<WorkerId, WorkerId>;  // From and to.

// What is known of the links between workers, and which are being measured.
//
// A small cluster measures every pair of workers. In a large cluster that would send gigabytes, so a link is
// assumed to be like others between the same two subnets until it comes into use. Workers that join together
// also slow each other's measurements, so each link in use is reviewed: it is measured once more, by itself.
class LinkTable {
 public:
  struct Measurement {
    cluster::Link link;  // link.exists() is false while the link is broken.
    std::string error;
    bool is_reviewed = false;
  };
  // Why a link is being measured.
  enum class Purpose {
    kPlanning,  // Planning waits for the result.
    kRetry,     // The link is broken, and may have come back.
    kReview,
  };

  // Adds a worker, and returns the links that should be measured for it.
  std::vector<LinkEnds> add(WorkerId worker, const std::string& host);
  void remove(WorkerId worker);
  [[nodiscard]] bool has(WorkerId worker) const { return subnets_.contains(worker); }
  [[nodiscard]] bool is_large() const;

  // The measured link, or else an estimate. Both ends must have measured their link to the coordinator.
  [[nodiscard]] cluster::Link between(WorkerId from, WorkerId to) const;
  [[nodiscard]] const std::map<LinkEnds, Measurement>& measurements() const { return measurements_; }
  [[nodiscard]] const std::map<LinkEnds, Purpose>& probes() const { return probes_; }

  // Notes that the link is being measured. Returns false if it already was, in which case no Probe need be
  // sent.
  bool begin_probe(LinkEnds ends, Purpose purpose);
  // Takes a Probe's answer. True if routes and plans have something new to consider.
  bool record(WorkerId from, const wire::ProbedT& probed);
  void mark_broken(LinkEnds ends, const std::string& error) { measurements_[ends] = {.error = error}; }

  // Returns the next link to review, starting with those in `used`. A small cluster also reviews its other
  // links, since a group is formed only over links that are known to be fast.
  [[nodiscard]] std::optional<LinkEnds> next_to_review(std::vector<LinkEnds> used) const;
  // Whether a review has clearly changed a link's figures since the last call.
  bool take_review_news() { return std::exchange(has_review_news_, false); }

 private:
  using Subnets = std::pair<int, int>;

  [[nodiscard]] Subnets subnets_of(LinkEnds ends) const {
    return {subnets_.at(ends.first), subnets_.at(ends.second)};
  }

  std::map<std::string, int> subnet_numbers_;
  std::map<WorkerId, int> subnets_;
  std::map<LinkEnds, Measurement> measurements_;
  std::map<Subnets, cluster::Link> samples_;  // The fastest link measured between two subnets, or none yet.
  std::map<LinkEnds, Purpose> probes_;
  bool has_review_news_ = false;
};

}  // namespace millrace::coordinator
