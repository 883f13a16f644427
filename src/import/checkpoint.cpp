#include "import/checkpoint.h"

#include <algorithm>
#include <charconv>
#include <map>
#include <optional>

#include "base/error.h"
#include "base/text.h"
#include "import/safetensors.h"
#include "import/tokenizer.h"
#include "model/hyperparameters.h"

namespace millrace::import {
namespace {

using model::Dims;
using model::Hyperparameters;

bool consume(std::string_view& text, std::string_view prefix) {
  if (!text.starts_with(prefix)) return false;
  text.remove_prefix(prefix.size());
  return true;
}

std::optional<unsigned> consume_number(std::string_view& text) {
  unsigned number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc()) return std::nullopt;
  text.remove_prefix(end - text.data());
  return number;
}

// Where a stored tensor belongs in the GGUF.
struct Target {
  std::string name;  // The tensor's name in the GGUF.
  // Set if the stored tensor is only this expert's matrix of the GGUF tensor.
  std::optional<unsigned> expert;
};

std::optional<Target> target_of(const model::Family& family, std::string_view stored) {
  consume(stored, family.body_prefix);
  std::string prefix;
  if (consume(stored, family.layer_prefix)) {
    const std::optional<unsigned> layer = consume_number(stored);
    if (!layer || !consume(stored, ".")) return std::nullopt;
    prefix = std::format("blk.{}.", *layer);
  }
  for (const auto& [pattern, module] : prefix.empty() ? family.end_modules : family.layer_modules) {
    std::string_view rest = stored;
    std::optional<unsigned> expert;
    const std::size_t slot = pattern.find('#');
    if (!consume(rest, pattern.substr(0, slot))) continue;
    if (slot != std::string_view::npos) {
      expert = consume_number(rest);
      if (!expert || !consume(rest, pattern.substr(slot + 1))) continue;
    }
    if (rest.empty()) rest = ".weight";  // Stacked experts are bare parameters.
    if (rest == ".weight" || rest == ".bias")
      return Target{std::format("{}{}{}", prefix, module, rest), expert};
  }
  return std::nullopt;
}

// Whether the tensor is one of the constants that older versions of transformers saved along with the
// weights.
bool is_buffer(std::string_view name) {
  return name.ends_with("rotary_emb.inv_freq") || name.ends_with(".attn.bias") ||
         name.ends_with(".attn.masked_bias");
}

// A GGUF tensor is one matrix, or one for each expert. Each comes from a run of a stored tensor's values.
struct Slice {
  const StoredTensor* stored = nullptr;
  std::int64_t first_value = 0;
};

ValueSource joined(const std::vector<Slice>& slices, std::int64_t slice_values) {
  std::vector<std::pair<StoredTensor, std::int64_t>> owned;
  owned.reserve(slices.size());
  for (const Slice& slice : slices) owned.emplace_back(*slice.stored, slice.first_value);
  return [owned = std::move(owned), slice_values](std::int64_t first, std::span<float> out) {
    while (!out.empty()) {
      const auto& [stored, start] = owned[first / slice_values];
      const std::int64_t count = std::min<std::int64_t>(std::ssize(out), slice_values - first % slice_values);
      stored.read(start + first % slice_values, out.first(count));
      first += count;
      out = out.subspan(count);
    }
  };
}

ValueSource transposed(ValueSource source, const Dims& dims) {
  return [source = std::move(source), dims](std::int64_t first, std::span<float> out) {
    std::vector<float> column(out.size() / dims[0]);
    for (std::int64_t i = 0; i < dims[0]; ++i) {
      source(i * dims[1] + first / dims[0], column);
      for (std::size_t row = 0; row < column.size(); ++row) out[row * dims[0] + i] = column[row];
    }
  };
}

// Within each head, outputs i and i + head_size / 2 become neighbours. Each output has `run` values.
ValueSource interleaved(ValueSource source, std::int64_t run, int head_size) {
  return [source = std::move(source), run, head_size](std::int64_t first, std::span<float> out) {
    for (std::int64_t done = 0; done < std::ssize(out); done += run) {
      const std::int64_t output = (first + done) / run;
      const std::int64_t in_head = output % head_size;
      source((output - in_head + in_head / 2 + in_head % 2 * (head_size / 2)) * run, out.subspan(done, run));
    }
  };
}

// Whether two stored tensors hold the same values.
bool are_equal(const StoredTensor& a, const StoredTensor& b) {
  std::vector<float> row_of_a(a.dims.back());
  std::vector<float> row_of_b(row_of_a.size());
  for (std::int64_t row = 0; &a != &b && row < a.dims.front(); ++row) {
    a.read(row * a.dims.back(), row_of_a);
    b.read(row * a.dims.back(), row_of_b);
    if (row_of_a != row_of_b) return false;
  }
  return true;
}

// Copies the sampling defaults of generation_config.json to llama.cpp's keys.
void write_sampling(const fs::path& folder, model::Metadata& metadata) {
  const model::Config config = model::Config::if_present(folder / "generation_config.json");
  const auto copy = [&](const char* name, const char* key, double least, double most) {
    if (!config.has(name)) return;
    if (config.number(name) < least || config.number(name) > most)
      config.refuse(name, std::format("must be from {} to {}", least, most));
    metadata.set_number(std::format("general.sampling.{}", key), static_cast<float>(config.number(name)));
  };
  copy("temperature", "temp", 0, 100);
  copy("top_p", "top_p", 0, 1);
  copy("min_p", "min_p", 0, 1);
  copy("repetition_penalty", "penalty_repeat", 0.01, 100);
  if (config.has("top_k"))
    metadata.set_integer("general.sampling.top_k", std::max(0, config.integer("top_k")));
  if (!config.flag("do_sample", true)) metadata.set_number("general.sampling.temp", 0);
}

// Gathers the stored tensors under their GGUF names.
class Gatherer {
 public:
  Gatherer(const Hyperparameters& model, const model::Metadata& keys)
      : model_(model), possible_(model::possible_tensors(keys, model.vocabulary)) {
    // Some layers of an expert model may be dense.
    for (int layer = 0; layer < model.layers && model.experts > 0; ++layer) {
      const auto name = [=](std::string_view part) {
        return std::format("blk.{}.ffn_{}.weight", layer, part);
      };
      possible_[name("gate")] = possible_[name("up")] = {model.width, model.feed_forward, 1, 1};
      possible_[name("down")] = {model.feed_forward, model.width, 1, 1};
    }
  }

  // Empty if the model has no such tensor.
  [[nodiscard]] std::optional<Dims> dims_of(const std::string& name) const {
    const auto found = possible_.find(name);
    return found == possible_.end() ? std::nullopt : std::optional(found->second);
  }

  void add(const StoredTensor& stored) {
    const std::optional<Target> target = target_of(*model_.family, stored.name);
    if (!target) refuse(stored, std::format("has no place in a {} model", model_.family->name));
    if (!stored.holds_floats())
      refuse(stored, std::format("is {}; only F32, F16 and BF16 can be imported", stored.type));
    constexpr std::string_view kFused = "gate_up_exps.weight";
    if (target->name.ends_with(kFused)) {
      const std::string prefix = target->name.substr(0, target->name.size() - kFused.size());
      place(stored, {prefix + "gate_exps.weight"}, 0, 2);
      place(stored, {prefix + "up_exps.weight"}, 1, 2);
    } else {
      place(stored, *target, 0, 1);
    }
  }

  std::map<std::string, std::vector<Slice>> finish() {
    if (model_.tied_head) {
      // A tied matrix may have been saved as the head or as the embedding. As in transformers, a head that
      // differs from the embedding is kept.
      const auto head = slices_.find("output.weight");
      if (head != slices_.end() &&
          are_equal(*head->second[0].stored,
                    *slices_.try_emplace("token_embd.weight", head->second).first->second[0].stored))
        slices_.erase(head);
    }
    return std::move(slices_);
  }

  [[nodiscard]] bool is_transposed(const std::string& name, const Dims& dims) const {
    return model_.family->transposed_layers && name.starts_with("blk.") && dims[1] > 1;
  }

 private:
  [[noreturn]] static void refuse(const StoredTensor& stored, std::string_view complaint) {
    throw InputError("{}: {}", stored.file->name(),
                     printable(std::format("tensor {} {}", stored.name, complaint)));
  }

  // Each stored matrix is `shares` matrices of the target's size on top of each other. This takes the one
  // numbered `share`.
  void place(const StoredTensor& stored, const Target& target, int share, int shares) {
    const std::optional<Dims> dims = dims_of(target.name);
    if (!dims || target.expert.value_or(0) >= (*dims)[2])
      refuse(stored, "has no place in the model that config.json describes");
    Dims wanted{(*dims)[0], (*dims)[1] * shares, target.expert ? 1 : (*dims)[2], 1};
    if (is_transposed(target.name, *dims)) std::swap(wanted[0], wanted[1]);
    Dims actual{1, 1, 1, 1};
    if (stored.dims.size() > actual.size()) refuse(stored, "has too many dimensions");
    std::ranges::reverse_copy(stored.dims, actual.begin());
    if (actual != wanted) {
      refuse(stored, std::format("is {}, but config.json makes it {}", model::describe(actual),
                                 model::describe(wanted)));
    }
    std::vector<Slice>& slices = slices_[target.name];
    slices.resize((*dims)[2]);
    for (std::int64_t i = 0; i < wanted[2]; ++i) {
      Slice& slice = slices[target.expert.value_or(0) + i];
      if (slice.stored != nullptr) refuse(stored, std::format("is also in {}", slice.stored->file->name()));
      slice = {&stored, (i * shares + share) * (*dims)[0] * (*dims)[1]};
    }
  }

  const Hyperparameters& model_;
  std::map<std::string, Dims> possible_;
  std::map<std::string, std::vector<Slice>> slices_;
};

void add_tensors(Conversion& conversion, const Hyperparameters& parameters, const fs::path& folder) {
  std::vector<StoredTensor> stored;
  for (const fs::path& file : weight_files(folder))
    std::ranges::move(read_safetensors(file), std::back_inserter(stored));
  Gatherer gatherer(parameters, conversion.metadata);
  for (const StoredTensor& tensor : stored) {
    if (!is_buffer(tensor.name)) gatherer.add(tensor);
  }
  for (const auto& [name, slices] : gatherer.finish()) {
    if (std::ranges::count(slices, nullptr, &Slice::stored) > 0) {
      throw InputError("{}: some experts of tensor {} are missing", folder.string(), name);
    }
    const Dims dims = gatherer.dims_of(name).value();
    ValueSource source = joined(slices, dims[0] * dims[1]);
    if (gatherer.is_transposed(name, dims)) source = transposed(std::move(source), dims);
    const bool rotated =
        name.find(".attn_q.") != std::string::npos || name.find(".attn_k.") != std::string::npos;
    if (rotated && parameters.family->interleaves_rope) {
      source = interleaved(std::move(source), name.ends_with(".bias") ? 1 : dims[0], parameters.head_size);
    }
    conversion.tensors.push_back(model::make_tensor(name, model::kF32, dims));
    conversion.sources.emplace_back(std::move(source));
  }
  const std::vector<float>& factors = parameters.rope.frequency_factors;
  if (factors.empty()) return;
  const model::Tensor tensor =
      model::make_tensor("rope_freqs.weight", model::kF32, {std::ssize(factors), 1, 1, 1});
  const auto place = std::ranges::lower_bound(conversion.tensors, tensor.name, {}, &model::Tensor::name);
  conversion.sources.emplace(conversion.sources.begin() + (place - conversion.tensors.begin()),
                             ValueSource([factors](std::int64_t, std::span<float> out) {
                               std::ranges::copy(factors, out.begin());
                             }));
  conversion.tensors.insert(place, tensor);
}

}  // namespace

const std::vector<std::string>& checkpoint_side_files() {
  static const std::vector<std::string> kNames{"config.json",
                                               "generation_config.json",
                                               "tokenizer_config.json",
                                               "special_tokens_map.json",
                                               "added_tokens.json",
                                               "chat_template.jinja",
                                               "chat_template.json",
                                               kToolTemplate,
                                               "tokenizer.json",
                                               "tokenizer.model",
                                               "vocab.json",
                                               "merges.txt"};
  return kNames;
}

Hyperparameters importable_hyperparameters(const fs::path& folder) {
  model::require_unquantized(model::Config(folder / "config.json"));
  return model::read_hyperparameters(folder / "config.json");
}

Conversion convert_checkpoint(const fs::path& folder, const std::string& name,
                              model::Quantization quantization) {
  Hyperparameters parameters = importable_hyperparameters(folder);
  parameters.name = name;
  Conversion conversion{model::gguf_keys(parameters, folder.string())};
  add_tensors(conversion, parameters, folder);
  // llama.cpp would silently let the embedding stand in for a missing head.
  if (!parameters.tied_head &&
      std::ranges::count(conversion.tensors, "output.weight", &model::Tensor::name) == 0)
    throw InputError("{}: tensor output.weight is missing", folder.string());
  const model::Shape shape =
      quantized(model::examine(conversion.metadata, conversion.tensors, parameters.vocabulary), quantization);
  for (model::Tensor& tensor : conversion.tensors)
    tensor = *std::ranges::lower_bound(shape.tensors, tensor.name, {}, &model::Tensor::name);
  write_tokenizer(folder, parameters, conversion.metadata);
  write_sampling(folder, conversion.metadata);
  return conversion;
}

}  // namespace millrace::import
