#include "import/gguf_writer.h"

#include <ggml.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <deque>
#include <future>
#include <limits>
#include <thread>

#include "base/error.h"
#include "base/progress.h"
#include "base/units.h"
#include "import/disk.h"
#include "model/gguf.h"
#include "model/types.h"

namespace millrace::import {
namespace {

constexpr std::int64_t kChunkValues = 1 << 20;
constexpr float kLargestF16 = 65504;

std::string encode_rows(const Conversion& conversion, std::size_t index, std::int64_t first_row,
                        std::int64_t rows) {
  const model::Tensor& tensor = conversion.tensors[index];
  std::string bytes(model::bytes_of(tensor.type, rows * tensor.dims[0]), '\0');
  if (const auto* copy = std::get_if<ByteSource>(&conversion.sources[index])) {
    (*copy)(model::bytes_of(tensor.type, first_row * tensor.dims[0]), bytes);
    return bytes;
  }
  std::vector<float> values(rows * tensor.dims[0]);
  std::get<ValueSource>(conversion.sources[index])(first_row * tensor.dims[0], values);
  const float limit = tensor.type == model::kF32 ? std::numeric_limits<float>::max() : kLargestF16;
  const auto bad = std::ranges::find_if(values, [=](float value) { return !(std::abs(value) <= limit); });
  if (bad != values.end()) {
    throw InputError("{}: tensor {} holds the value {}; {}", conversion.metadata.file(), tensor.name, *bad,
                     std::isfinite(*bad) ? "only --quantize f32 can store it" : "the weights are corrupt");
  }
  ggml_quantize_chunk(static_cast<ggml_type>(tensor.type), values.data(), bytes.data(), 0, rows,
                      tensor.dims[0], nullptr);
  return bytes;
}

}  // namespace

void write_gguf(Conversion conversion, model::Quantization quantization, const fs::path& path) {
  constexpr std::array kFileTypes{0, 1, 7, 2};  // llama_ftype, for each Quantization.
  conversion.metadata.set_integer("general.file_type", kFileTypes[static_cast<int>(quantization)]);
  conversion.metadata.set_integer("general.quantization_version", GGML_QNT_VERSION);
  const std::string header = model::encode_gguf_header(conversion.metadata, conversion.tensors);
  const std::uint64_t total =
      conversion.tensors.back().offset + model::padded(conversion.tensors.back().bytes);
  require_room(path, total);

  AtomicFile file(path);
  Progress progress(std::format("Importing {} as {}", conversion.metadata.text("general.name", "the model"),
                                name_of(quantization)));
  std::uint64_t written = 0;
  const auto write = [&](const std::string& bytes) {
    file.write(bytes);
    written += bytes.size();
    progress.update(static_cast<double>(written) / static_cast<double>(total),
                    format_bytes(static_cast<double>(total)));
  };
  write(header);

  const std::size_t threads = std::clamp(std::thread::hardware_concurrency(), 1U, 16U);
  for (std::size_t index = 0; index < conversion.tensors.size(); ++index) {
    const model::Dims& dims = conversion.tensors[index].dims;
    const std::int64_t rows = dims[1] * dims[2] * dims[3];
    const std::int64_t chunk_rows = std::max<std::int64_t>(1, kChunkValues / dims[0]);
    const auto policy = rows > chunk_rows ? std::launch::async : std::launch::deferred;
    std::deque<std::future<std::string>> chunks;
    for (std::int64_t row = 0; row < rows || !chunks.empty(); chunks.pop_front()) {
      for (; row < rows && chunks.size() <= threads; row += chunk_rows) {
        chunks.push_back(std::async(policy, encode_rows, std::cref(conversion), index, row,
                                    std::min(chunk_rows, rows - row)));
      }
      write(chunks.front().get());
    }
    write(std::string(model::padded(written) - written, '\0'));
  }
  file.commit();
}

}  // namespace millrace::import
