#pragma once

#include "coordinator/routes.h"

namespace millrace::coordinator {

// Workers that join together measure all their links at once, which makes each look slower than it is. The
// scheduler would then cut its batches too small. So every link in use is measured once more, by itself.
// In a small cluster the others are too, since a group is formed only over a link that is known to be fast.
class LinkReview {
 public:
  explicit LinkReview(Roster& roster) : roster_(roster) {}

  // Call it while the cluster is idle. Has the flow's next link measured, unless one is being. When none is
  // left, true once if any turned out clearly faster.
  bool advance(const Flow& flow);
  // False if the measurement is not the one asked for. The better of the two figures stands.
  bool take(Member& member, const wire::ProbedT& probed);

 private:
  Roster& roster_;
  MemberId from_ = 0;  // Of the link being measured; 0 for none.
  MemberId to_ = 0;
  bool improved_ = false;
};

}  // namespace millrace::coordinator
