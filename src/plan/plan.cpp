#include "plan/plan.h"

namespace millrace::plan {

Layout Plan::layout() const {
  Layout layout;
  for (const Node& node : nodes) layout.push_back({node.layers, node.pipeline});
  return layout;
}

}  // namespace millrace::plan
