#pragma once

#include "worker/compute.h"
#include "worker/measurer.h"
#include "worker/peer_port.h"

namespace millrace::worker {

class Loader;

// What all of a worker's models share.
struct Premises {
  wire::Loop& loop;
  const Options& options;
  wire::Key key;
  Compute& compute;
  PeerPort& port;
  std::uint64_t instance = wire::random_id();
  std::vector<Loader*> loaders;  // Which share the device's memory.
  Measurer measurer;
};

}  // namespace millrace::worker
