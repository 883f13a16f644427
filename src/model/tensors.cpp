#include "model/tensors.h"

#include <format>

namespace millrace::model {

Tensor make_tensor(std::string name, int type, const Dims& dims) {
  Tensor tensor{.name = std::move(name), .type = type, .dims = dims};
  tensor.bytes = bytes_of(type, tensor.values());
  return tensor;
}

std::string describe(const Dims& dims) {
  std::size_t used = dims.size();
  while (used > 1 && dims[used - 1] == 1) --used;
  std::string text = std::to_string(dims[0]);
  for (std::size_t i = 1; i < used; ++i) text += std::format(" x {}", dims[i]);
  return text;
}

}  // namespace millrace::model
