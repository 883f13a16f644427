#include <gguf.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <functional>

#include "base/error.h"
#include "model/digest.h"
#include "model/model_file.h"
#include "model/types.h"
#include "tiny_model.h"

namespace millrace::model {
namespace {

using Kind = Part::Kind;
using testing::HasSubstr;
using testing::ThrowsMessage;

class Files : public testing::Test {
 protected:
  void SetUp() override { setenv("MILLRACE_HOME", folder_.c_str(), 1); }
  void TearDown() override { fs::remove_all(folder_); }

  fs::path save(const std::string& bytes, const char* name = "model.gguf") {
    write_file(folder_ / name, bytes);
    return folder_ / name;
  }

  // Reads in pieces of an awkward size, as a transfer might.
  static std::string bytes_of(const ModelFile& model, Part part) {
    std::string bytes;
    std::string piece(77, 'x');
    while (const std::size_t count = model.read_part(part, bytes.size(), piece))
      bytes.append(piece, 0, count);
    return bytes;
  }

  static std::vector<fs::path> send(const ModelFile& model, LayerRange range) {
    std::vector<fs::path> paths;
    for (const Part& part : model.shape().parts(range)) {
      paths.push_back(part_path(model.part_sha256(part)));
      write_file(paths.back(), bytes_of(model, part));
    }
    return paths;
  }

  static std::string values_of(const ModelFile& model, const std::string& name) {
    std::string bytes(model.find(name)->bytes, '\0');
    model.read(*model.find(name), 0, bytes);
    return bytes;
  }

  fs::path folder_ = fs::temp_directory_path() / std::format("millrace-model-test-{}", getpid());
};

TEST_F(Files, EveryPartIsAGgufThatGgmlReadsAndHasItsHash) {
  for (const Family& family : families()) {
    const ModelFile model(save(TinyModel(family.name).encode()));
    for (const Part& part : model.shape().parts({0, 3})) {
      const fs::path path = save(bytes_of(model, part), "part.gguf");
      EXPECT_EQ(fs::file_size(path), model.part_bytes(part));
      EXPECT_EQ(sha256_of_file(path), model.part_sha256(part));
      gguf_context* theirs = gguf_init_from_file(path.c_str(), {.no_alloc = true});
      ASSERT_NE(theirs, nullptr) << family.name << ", " << model.shape().name_of(part);
      EXPECT_EQ(gguf_get_n_tensors(theirs), std::ssize(model.tensors(part)));
      gguf_free(theirs);
    }
  }
}

TEST_F(Files, PartsGiveAWorkerItsLayersAndTheWholeShape) {
  for (const bool tied : {false, true}) {
    const ModelFile whole(save(TinyModel("qwen3moe", tied).encode()));
    const ModelFile held = ModelFile::from_parts(send(whole, {1, 3}));
    EXPECT_TRUE(held.holds({1, 3}));
    EXPECT_FALSE(held.holds({0, 3}));
    EXPECT_FALSE(held.holds({1, 4}));
    EXPECT_EQ(held.find("token_embd.weight") != nullptr, tied);
    EXPECT_EQ(held.shape().weight_bytes(), whole.shape().weight_bytes());
    EXPECT_EQ(held.part_sha256({}), whole.part_sha256({}));
    std::uint64_t bytes = 0;
    for (const Tensor& tensor : held.tensors()) {
      EXPECT_EQ(values_of(held, tensor.name), values_of(whole, tensor.name));
      bytes += tensor.bytes;
    }
    EXPECT_EQ(bytes, whole.shape().weight_bytes({1, 3}));
  }
}

TEST_F(Files, EveryStageGetsTheRopeFactors) {
  TinyModel tiny;
  tiny.tensors.push_back(make_tensor("rope_freqs.weight", kF32, {4, 1, 1, 1}));
  const ModelFile whole(save(tiny.encode()));
  EXPECT_EQ(values_of(ModelFile::from_parts(send(whole, {1, 2})), "rope_freqs.weight"),
            values_of(whole, "rope_freqs.weight"));
}

TEST_F(Files, AHashFollowsThePartsContentAlone) {
  TinyModel tiny;
  const Part layer{Kind::kLayer, 1};
  const std::string first = ModelFile(save(tiny.encode())).part_sha256(layer);
  std::ranges::reverse(tiny.tensors);
  std::string bytes = tiny.encode();
  EXPECT_EQ(ModelFile(save(bytes)).part_sha256(layer), first);
  bytes[std::ranges::find(tiny.tensors, "blk.1.ffn_up.weight", &Tensor::name)->offset] ^= 1;
  EXPECT_NE(ModelFile(save(bytes)).part_sha256(layer), first);
}

TEST_F(Files, AHashIsComputedOnce) {
  const fs::path path = save(TinyModel().encode());
  const std::string real = ModelFile(path).part_sha256({Kind::kShared});
  const fs::path note = *fs::directory_iterator(hashes_directory());
  write_file(note, std::string(64, 'a'));
  EXPECT_EQ(ModelFile(path).part_sha256({Kind::kShared}), std::string(64, 'a'));
  write_file(note, "damaged");
  EXPECT_EQ(ModelFile(path).part_sha256({Kind::kShared}), real);
}

TEST_F(Files, WhatLlamaCppCannotRunIsRefusedByName) {
  const auto expect_refusal = [&](const char* message, const std::function<void(TinyModel&)>& spoil) {
    TinyModel tiny;
    spoil(tiny);
    EXPECT_THAT([&] { return ModelFile(save(tiny.encode())); },
                ThrowsMessage<InputError>(testing::AllOf(HasSubstr(message), HasSubstr("model.gguf"))));
  };
  expect_refusal("output_norm.weight", [](TinyModel& m) { m.tensor("output_norm.weight").name = "other"; });
  expect_refusal("is there twice", [](TinyModel& m) { m.tensors.push_back(m.tensors.back()); });
  expect_refusal("has wrong shape",
                 [](TinyModel& m) { m.metadata.set_integer("llama.feed_forward_length", 64); });
  expect_refusal("llama.block_count", [](TinyModel& m) { m.metadata.set_text("llama.block_count", "3"); });
  expect_refusal("token_embd.weight",
                 [](TinyModel& m) { m.metadata.set_texts("tokenizer.ggml.tokens", {"a"}); });
  expect_refusal("does not generate text",
                 [](TinyModel& m) { m.metadata.set_flag("llama.attention.causal", false); });
  expect_refusal("no weight type", [](TinyModel& m) { m.tensors.back().type = GGML_TYPE_Q8_1; });
  expect_refusal("output_norm.weight is f16", [](TinyModel& m) {
    m.tensor("output_norm.weight") = make_tensor("output_norm.weight", kF16, {32, 1, 1, 1});
  });
  // llama.cpp aborts on this one.
  expect_refusal("GGML_ASSERT", [](TinyModel& m) { m.metadata.set_integer("llama.block_count", 100'000); });
}

TEST_F(Files, ASlidingWindowLimitsTheContext) {
  TinyModel tiny;
  tiny.metadata.set_integer("llama.attention.sliding_window", 4);
  EXPECT_EQ(ModelFile(save(tiny.encode())).shape().context, 4);
}

TEST(Shapes, TheFirstMistralStopsAtTheWindowThatItsFilesOmit) {
  const Shape later = builtin_shape("mistral-7b").value();
  Metadata keys = later.keys;
  EXPECT_EQ(examine(keys, later.tensors, later.vocabulary).context, 32768);
  keys.set_number("llama.rope.freq_base", 10000);
  EXPECT_EQ(examine(keys, later.tensors, later.vocabulary).context, 4096);
}

TEST(Shapes, AWindowThatIsComputedLimitsNothing) {
  const Shape shape = builtin_shape("gpt-oss-20b").value();
  EXPECT_EQ(shape.context, 131072);
  EXPECT_EQ(shape.weight_type, "mxfp4");
  EXPECT_EQ(shape.traits.layers[0].per_token.kv_values, 0);
  EXPECT_EQ(shape.traits.layers[0].per_sequence.kv_values, 128 * 1024);
  EXPECT_EQ(shape.traits.layers[1].per_token.kv_values, 1024);
}

TEST_F(Files, AFileCutAnywhereIsRefused) {
  TinyModel tiny;
  const fs::path path = save(tiny.encode());
  const Tensor& last = tiny.tensors.back();
  for (auto size = static_cast<std::int64_t>(last.offset + last.bytes) - 1; size >= 0; size -= 41) {
    fs::resize_file(path, size);
    EXPECT_THROW(ModelFile{path}, InputError) << size;
  }
}

TEST(Parts, AHashCannotNameAnotherFolder) {
  EXPECT_THROW(part_path("../" + std::string(61, 'a')), InputError);
}

TEST(Digest, MatchesTheStandardsExample) {
  EXPECT_EQ(sha256_of("abc"), "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");
}

TEST(Shapes, BuiltInOnesHaveTheirPublishedParameterCounts) {
  const std::pair<const char*, double> billions[] = {{"llama2-70b", 68.98},
                                                     {"LLaMA1_30B", 32.53},
                                                     {"llama3.1-8b", 8.03},
                                                     {"qwen3-30b-a3b", 30.53},
                                                     {"qwen3-32b", 32.76},
                                                     {"gpt2", 0.1244},
                                                     {"deepseek-v4-flash", 284.3},
                                                     {"deepseek-v4-pro", 1573},
                                                     {"deepseek-v4.1-flash", 552 + 196.6},
                                                     {"glm-5.3-flash", 313.3},
                                                     {"glm-5", 744},
                                                     {"glm-5.2", 743.4},
                                                     {"qwen3.8-flash-next", 125.7 + 51.2},
                                                     {"qwen3.5-27b", 26.9},
                                                     {"qwen3.5-35b-a3b", 34.66},
                                                     {"qwen3.5-122b-a10b", 122.1},
                                                     {"qwen3.5-397b-a17b", 396.3},
                                                     {"qwen3-coder-next", 79.67},
                                                     {"gpt-oss-20b", 20.91},
                                                     {"gpt-oss-120b", 116.8}};
  for (const auto& [name, published] : billions) {
    const auto bytes = static_cast<double>(builtin_shape(name, Quantization::kF32).value().weight_bytes());
    EXPECT_NEAR(bytes / 4e9 / published, 1, 1e-3) << name;
  }
  EXPECT_FALSE(builtin_shape("llama9"));
  for (const std::string& name : builtin_shape_names())
    EXPECT_EQ(builtin_shape(name, Quantization::kQ4_0)->name, name);
}

}  // namespace
}  // namespace millrace::model
