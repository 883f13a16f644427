#pragma once

#include <algorithm>

#include "schedule/topology.h"

namespace millrace::schedule {

inline bool has_on_own_disk(const Catalog& catalog, const Stage& stage, const Segment& segment) {
  return stage.store.holder != 0 && catalog.covers(segment.name, stage.layers, stage.store.holder);
}

// How long a stage is expected to take to restore the segments. Disks are not measured, and are all taken to
// be as fast as a SATA SSD.
inline double restoring_s(const Catalog& catalog, const Stage& stage, std::span<const Segment> segments) {
  constexpr double kDiskBytesPerS = 5e8;
  constexpr double kLeastS = 0.005;
  const double fetch_bytes_per_s = std::min(kDiskBytesPerS, stage.store.fetch_bytes_per_s);
  double seconds = kLeastS;
  for (const Segment& segment : segments)
    seconds += stage.store.bytes_of(segment) /
               (has_on_own_disk(catalog, stage, segment) ? kDiskBytesPerS : fetch_bytes_per_s);
  return seconds;
}

}  // namespace millrace::schedule
