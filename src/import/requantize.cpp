#include "import/requantize.h"

#include <ggml.h>

#include "model/types.h"

namespace millrace::import {

Conversion requantize(const model::ModelFile& file, model::Quantization quantization) {
  Conversion conversion{model::Metadata(file.metadata().file()),
                        quantized(file.shape(), quantization).tensors};
  for (const auto& [key, value] : file.metadata().values()) {
    if (!key.starts_with("split.") && key != "general.alignment") conversion.metadata.set(key, value);
  }
  for (const model::Tensor& tensor : file.tensors()) {
    if (tensor.type == conversion.tensors[conversion.sources.size()].type) {
      conversion.sources.emplace_back(
          ByteSource(std::bind_front(&model::ModelFile::read, file, std::cref(tensor))));
      continue;
    }
    conversion.sources.emplace_back(ValueSource([file, &tensor](std::int64_t first, std::span<float> out) {
      const std::uint64_t offset = model::bytes_of(tensor.type, first);
      if (tensor.type == model::kF32)
        return file.read(tensor, offset, {reinterpret_cast<char*>(out.data()), out.size_bytes()});
      std::vector<char> bytes(model::bytes_of(tensor.type, std::ssize(out)));
      file.read(tensor, offset, bytes);
      ggml_get_type_traits(static_cast<ggml_type>(tensor.type))
          ->to_float(bytes.data(), out.data(), std::ssize(out));
    }));
  }
  return conversion;
}

}  // namespace millrace::import
