#include "import/requantize.h"

#include <ggml.h>

#include "model/types.h"

namespace millrace::import {

Conversion requantize(const model::ModelFile& file, model::Quantization quantization) {
  Conversion conversion{file.shape(), model::Metadata(file.metadata().file())};
  for (const auto& [key, value] : file.metadata().values()) {
    if (!key.starts_with("split.") && key != "general.alignment") conversion.metadata.set(key, value);
  }
  for (const model::Tensor& tensor : file.tensors()) {
    conversion.tensors.push_back(model::plan_tensor(file.shape(), tensor.name, tensor.dims, quantization));
    conversion.sources.emplace_back([file, &tensor](std::int64_t first, std::span<float> out) {
      const std::uint64_t offset = model::bytes_of(tensor.type, first);
      if (tensor.type == model::kF32)
        return file.read(tensor, offset, {reinterpret_cast<char*>(out.data()), out.size_bytes()});
      std::vector<char> bytes(model::bytes_of(tensor.type, std::ssize(out)));
      file.read(tensor, offset, bytes);
      ggml_get_type_traits(static_cast<ggml_type>(tensor.type))
          ->to_float(bytes.data(), out.data(), std::ssize(out));
    });
  }
  return conversion;
}

}  // namespace millrace::import
