#include "model/gguf.h"

#include <algorithm>
#include <bit>

#include "base/error.h"
#include "base/text.h"
#include "base/units.h"
#include "model/types.h"

namespace millrace::model {
namespace {

constexpr std::uint32_t kVersion = 3;
constexpr std::uint64_t kMaxHeaderBytes = 128'000'000;
constexpr std::uint64_t kMaxEntries = 65536;
constexpr std::uint64_t kMaxNameBytes = 1024;
constexpr double kMaxTensorValues = 0x1p48;

class HeaderReader {
 public:
  explicit HeaderReader(const InputFile& file) : file_(file) {}

  GgufHeader read() {
    if (file_.size() < 4 || take(4) != "GGUF") {
      throw InputError("{} is not a GGUF file, or is corrupt: it does not begin with \"GGUF\"", file_.name());
    }
    if (const auto version = number<std::uint32_t>(); version != 2 && version != kVersion) {
      throw InputError("{}: GGUF version {} is not supported; little-endian versions 2 and 3 are",
                       file_.name(), version);
    }
    const auto tensors = number<std::uint64_t>();
    const auto values = number<std::uint64_t>();
    if (tensors > kMaxEntries || values > kMaxEntries)
      corrupt(std::format("it claims {} tensors and {} keys", tensors, values));
    GgufHeader header{Metadata(file_.name())};
    for (std::uint64_t i = 0; i < values; ++i) {
      const std::string key = name();
      if (header.metadata.has(key)) corrupt(std::format("key {} is there twice", key));
      header.metadata.set(key, value());
    }
    for (std::uint64_t i = 0; i < tensors; ++i) header.tensors.push_back(tensor());
    place_tensors(header);
    return header;
  }

 private:
  [[noreturn]] void corrupt(std::string_view cause) const {
    throw InputError("{} is corrupt near byte {}: {}", file_.name(), position_, printable(cause));
  }

  // Returns the next `count` bytes, which are valid until the next call.
  std::string_view take(std::uint64_t count) {
    if (count > kMaxHeaderBytes - position_) corrupt("its header would be larger than 128 MB");
    if (count > file_.size() - position_) {
      throw InputError("{} is truncated or corrupt: it ends inside its header, at byte {}", file_.name(),
                       file_.size());
    }
    if (const std::size_t had = bytes_.size(); position_ + count > had) {
      bytes_.resize(std::min(file_.size(), position_ + count + (1 << 16)));
      file_.read(had, std::span(bytes_).subspan(had));
    }
    position_ += count;
    return std::string_view(bytes_).substr(position_ - count, count);
  }

  template <typename Number>
  Number number() {
    Number number{};
    take(sizeof number).copy(reinterpret_cast<char*>(&number), sizeof number);
    return number;
  }

  std::string name() {
    const auto length = number<std::uint64_t>();
    if (length == 0 || length > kMaxNameBytes) corrupt(std::format("a name is {} bytes long", length));
    std::string text(take(length));
    if (text.find('\0') != std::string::npos) corrupt("a name holds a zero byte");
    return text;
  }

  Value value() {
    Value value{.type = number<ValueType>()};
    if (value.type == ValueType::kList) {
      value = {.type = number<ValueType>(), .list = true, .count = number<std::uint64_t>()};
      if (value.count > kMaxHeaderBytes) corrupt(std::format("a list claims {} items", value.count));
    }
    const std::uint64_t start = position_;
    if (value.type == ValueType::kText) {
      for (std::uint64_t i = 0; i < value.count; ++i) take(number<std::uint64_t>());
    } else if (size_of(value.type) > 0) {
      take(value.count * size_of(value.type));
    } else {
      corrupt(std::format("a value has the unknown type {}", static_cast<std::uint32_t>(value.type)));
    }
    value.bytes = bytes_.substr(start, position_ - start);
    return value;
  }

  Tensor tensor() {
    Tensor tensor{.name = name()};
    const auto rank = number<std::uint32_t>();
    if (rank > tensor.dims.size()) corrupt(std::format("tensor {} has {} dimensions", tensor.name, rank));
    double values = 1;
    for (std::uint32_t i = 0; i < rank; ++i) {
      tensor.dims[i] = number<std::int64_t>();
      values *= static_cast<double>(tensor.dims[i]);
      if (values < 1 || values > kMaxTensorValues)
        corrupt(std::format("tensor {} is {}", tensor.name, describe(tensor.dims)));
    }
    const auto type = number<std::uint32_t>();
    const std::optional<TypeInfo> info = weight_type_info(type);
    if (!info)
      corrupt(std::format("tensor {} has type {}, which is no weight type that this ggml knows", tensor.name,
                          type));
    if (tensor.dims[0] % info->block_values != 0) {
      corrupt(std::format("the rows of tensor {} do not fill whole {} blocks", tensor.name, info->name));
    }
    tensor.type = static_cast<int>(type);
    tensor.bytes = bytes_of(tensor.type, static_cast<std::int64_t>(values));
    tensor.offset = number<std::uint64_t>();
    return tensor;
  }

  // Makes offsets count from the start of the file.
  void place_tensors(GgufHeader& header) const {
    const std::string key = "general.alignment";
    const int alignment = header.metadata.integer(key, 32);
    if (header.metadata.has(key)) std::ignore = header.metadata.value(key, ValueType::kU32, false);
    if (!std::has_single_bit(static_cast<unsigned>(alignment)))
      header.metadata.refuse(key, "must be a power of two");
    const std::uint64_t start = padded(position_, alignment);
    std::uint64_t next = 0;
    std::uint64_t end = 0;
    for (Tensor& tensor : header.tensors) {
      if (tensor.offset != next || next >> 60 != 0) {
        corrupt(std::format("tensor {} does not begin where the one before it ends", tensor.name));
      }
      next += padded(tensor.bytes, alignment);
      tensor.offset += start;
      end = tensor.offset + tensor.bytes;
    }
    if (end > file_.size()) {
      throw InputError("{} is truncated: it has {} bytes of {}, so {} is missing; get it again", file_.name(),
                       file_.size(), end, format_bytes(static_cast<double>(end - file_.size())));
    }
  }

  const InputFile& file_;
  std::string bytes_;  // The part of the file that has been read so far.
  std::uint64_t position_ = 0;
};

}  // namespace

GgufHeader read_gguf_header(const InputFile& file) { return HeaderReader(file).read(); }

std::string encode_gguf_header(const Metadata& metadata, std::vector<Tensor>& tensors) {
  std::string bytes = "GGUF";
  append_number(bytes, kVersion);
  append_number<std::uint64_t>(bytes, tensors.size());
  append_number<std::uint64_t>(bytes, metadata.values().size());
  for (const auto& [key, value] : metadata.values()) {
    append_text(bytes, key);
    if (value.list) append_number(bytes, ValueType::kList);
    append_number(bytes, value.type);
    if (value.list) append_number(bytes, value.count);
    bytes += value.bytes;
  }
  std::uint64_t next = 0;
  for (Tensor& tensor : tensors) {
    std::uint32_t rank = tensor.dims.size();
    while (rank > 1 && tensor.dims[rank - 1] == 1) --rank;
    append_text(bytes, tensor.name);
    append_number(bytes, rank);
    for (std::uint32_t i = 0; i < rank; ++i) append_number(bytes, tensor.dims[i]);
    append_number<std::uint32_t>(bytes, tensor.type);
    append_number(bytes, next);
    tensor.offset = next;
    next += padded(tensor.bytes);
  }
  bytes.resize(padded(bytes.size()));
  for (Tensor& tensor : tensors) tensor.offset += bytes.size();
  return bytes;
}

std::vector<std::string> split_names(const std::string& name) {
  constexpr std::string_view kEnding = "-00000-of-00000.gguf";
  const auto fits = [](char pattern, char actual) {
    return pattern == '0' ? actual >= '0' && actual <= '9' : actual == pattern;
  };
  if (name.size() < kEnding.size()) return {name};
  const std::string stem = name.substr(0, name.size() - kEnding.size());
  if (!std::ranges::equal(kEnding, name.substr(stem.size()), fits)) return {name};
  const int count = std::stoi(name.substr(name.size() - 10, 5));
  if (count == 0) return {name};
  std::vector<std::string> names;
  for (int i = 1; i <= count; ++i) names.push_back(std::format("{}-{:05}-of-{:05}.gguf", stem, i, count));
  return names;
}

}  // namespace millrace::model
