#include "engine/cpu/graph_editor.h"

namespace millrace::engine::cpu {

float* scratch_floats(std::size_t count) {
  constexpr std::size_t kLine = 64;
  thread_local std::vector<float> scratch;
  scratch.resize(std::max(scratch.size(), count + kLine));
  void* start = scratch.data();
  std::size_t bytes = scratch.size() * sizeof(float);
  return static_cast<float*>(std::align(kLine, count * sizeof(float), start, bytes));
}

GraphEditor::GraphEditor(const Kernels& kernels, ggml_context* arena, std::vector<ggml_tensor*>& nodes)
    : kernels(kernels), arena(arena), nodes_(nodes) {
  uses_.reserve(2 * nodes.size());
  for (ggml_tensor* const& node : nodes) {
    uses_[node].place = &node - nodes.data();
    for (const ggml_tensor* source : node->src) {
      if (source != nullptr && source != node) ++uses_[source].readers;
    }
  }
}

ggml_tensor* GraphEditor::next() {
  while (next_ < nodes_.size()) {
    if (ggml_tensor* node = nodes_[next_++]) return node;
  }
  return nullptr;
}

ggml_tensor* GraphEditor::ahead(std::size_t places) const {
  return next_ + places <= nodes_.size() ? nodes_[next_ + places - 1] : nullptr;
}

ggml_tensor* GraphEditor::after(const ggml_tensor* node) const {
  const std::ptrdiff_t place = uses_.at(node).place;
  return place >= 0 && place + 1 < std::ssize(nodes_) ? nodes_[place + 1] : nullptr;
}

std::shared_ptr<void> GraphEditor::finish() {
  std::erase(nodes_, nullptr);
  return std::make_shared<decltype(kept_)>(std::move(kept_));
}

void GraphEditor::copy_operator(const ggml_tensor* from, ggml_tensor* to) {
  to->op = from->op;
  std::ranges::copy(from->op_params, to->op_params);
  std::ranges::copy(from->src, to->src);
}

bool GraphEditor::is_read_by(const ggml_tensor* tensor, int nodes) const {
  const auto use = uses_.find(tensor);
  return use != uses_.end() && use->second.place >= 0 && use->second.readers == nodes &&
         (tensor->flags & GGML_TENSOR_FLAG_OUTPUT) == 0;
}

ggml_tensor* GraphEditor::absorb(ggml_tensor*& result, ggml_op op,
                                 bool (*suits)(const ggml_tensor*, const ggml_tensor*)) {
  ggml_tensor* reader = ahead(1);
  if (reader == nullptr || !is_read_by(result, 1) || reader->op != op || reader->view_src != nullptr ||
      !is_floats(reader) || !ggml_are_same_shape(reader, result) ||
      (reader->src[0] != result && reader->src[1] != result)) {
    return nullptr;
  }
  ggml_tensor* other = reader->src[reader->src[0] == result ? 1 : 0];
  if (!suits(other, result)) return nullptr;
  remove(result);
  result = next();
  return other;
}

bool GraphEditor::absorb_unary(ggml_tensor*& result, ggml_unary_op op) {
  const ggml_tensor* reader = ahead(1);
  if (reader == nullptr || !is_read_by(result, 1) || reader->op != GGML_OP_UNARY ||
      ggml_get_unary_op(reader) != op || reader->view_src != nullptr || reader->src[0] != result)
    return false;
  remove(result);
  result = next();
  return true;
}

void GraphEditor::remove(const ggml_tensor* node) {
  if (const std::ptrdiff_t place = uses_[node].place; place >= 0) nodes_[place] = nullptr;
}

void GraphEditor::release(const ggml_tensor* node) {
  if (--uses_[node].readers == 0) remove(node);
}

}  // namespace millrace::engine::cpu
