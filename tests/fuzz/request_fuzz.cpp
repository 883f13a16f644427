#include <nlohmann/json.hpp>

#include "api/protocols/protocols.h"
#include "base/budget.h"
#include "import/checkpoint.h"
#include "tiny_checkpoint.h"

namespace millrace::fuzz {
namespace {

fs::path tiny_gguf() {
  constexpr auto kType = model::Quantization::kF32;
  fs::path path = scratch_file("tiny.gguf", "");
  import::write_gguf(import::convert_checkpoint(save_checkpoint(tiny_checkpoint()), "tiny", kType), kType,
                     path);
  return path;
}

}  // namespace

std::vector<std::string> seeds() {
  return {
      R"({"model":"tiny","prompt":["ab é","b"],"max_tokens":4,"stop":["b"],"n":2,"seed":1,"logit_bias":{"7":-1},"logprobs":2})",
      R"({"model":"tiny","prompt":[1,2,3],"temperature":0.5,"top_p":0.9,"stream":true,"stream_options":{"include_usage":true}})",
      R"({"model":"tiny","messages":[{"role":"user","content":[{"type":"text","text":"ab"}]}],"response_format":{"type":"json_schema",
          "json_schema":{"name":"s","schema":{"type":"object","required":["a"],"properties":{"a":{"type":"string","pattern":"a+"},
          "b":{"type":"array","items":{"$ref":"#"},"maxItems":2},"c":{"anyOf":[{"enum":[1]},{"type":"integer","minimum":3}]}}}}}})",
      R"({"model":"tiny","messages":[{"role":"user","content":"a"},{"role":"assistant","tool_calls":[{"id":"1","type":"function",
          "function":{"name":"f","arguments":"{}"}}]},{"role":"tool","tool_call_id":"1","content":"b"}],"tool_choice":"required",
          "tools":[{"type":"function","function":{"name":"f","parameters":{"type":"object"}}}]})",
      R"({"input":[{"role":"user","content":"a"},{"type":"function_call","call_id":"1","name":"f","arguments":"{}"},
          {"type":"function_call_output","call_id":"1","output":"b"}],"tools":[{"type":"custom","name":"f"}]})",
      R"({"system":"a","messages":[{"role":"user","content":[{"type":"tool_result","tool_use_id":"1","content":"b"}]}],
          "tools":[{"name":"f","strict":true,"input_schema":{"properties":{"a":{"minimum":0.5}}}}],"tool_choice":{"type":"any"}})",
      R"({"system":[{"type":"text","text":"a"}],"messages":[{"role":"user","content":[{"type":"image"},{"type":"document",
          "source":{"type":"base64","media_type":"text/plain","data":"YQ=="}}]},{"role":"assistant","content":[{"type":"tool_use",
          "id":"1","name":"f","input":{}}]},{"role":"user","content":[{"type":"tool_result","tool_use_id":"1","is_error":true,
          "content":[{"type":"tool_reference","tool_name":"g"}]}]}],"tools":[{"name":"f","input_schema":{}},{"name":"g",
          "defer_loading":true,"input_schema":{"properties":{"a":{"type":["string","null"]}}}}]})",
      R"({"input":[{"role":"user","content":[{"type":"input_file","file_data":"data:text/plain;base64,YQ=="}]},
          {"type":"tool_search_call","call_id":"1","arguments":{}},{"type":"tool_search_output","call_id":"1","tools":[{"type":
          "namespace","name":"n","tools":[{"type":"function","name":"g"}]}]}],"tools":[{"type":"tool_search","execution":"client"}]})",
  };
}

void feed(std::string_view bytes) {
  static const text::TextModel kText{model::ModelFile(tiny_gguf())};
  const auto has = [&](std::string_view word) { return bytes.find(word) != std::string_view::npos; };
  const auto read = has("\"system\":") ? api::read_message
                    : has("\"input\"") ? api::read_response
                    : has("messages")  ? api::read_chat_completion
                                       : api::read_completion;
  const Budget budget({1, 256'000'000});
  try {
    const Json body = api::parse_body(bytes);
    const api::Setting setting{kText, {}, 4096, "", "tiny"};
    if (read == api::read_message) api::count_message_tokens(api::Field(&body, ""), setting);
    api::Request request = read(api::Field(&body, ""), setting);
    if (request.format.enforcement != text::ReplyFormat::Enforcement::kNone)
      api::compile_grammar(request, kText);
  } catch (const api::Refusal& refusal) {
    throw InputError("{}", refusal.what());
  }
}

}  // namespace millrace::fuzz
