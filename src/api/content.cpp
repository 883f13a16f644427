#include "api/content.h"

#include <nlohmann/json.hpp>

#include <format>

#include "api/base64.h"
#include "api/request.h"
#include "base/budget.h"
#include "text/utf8.h"

namespace millrace::api {
namespace {

std::string titled(const Field& title, const std::string& text) {
  return title.text_or("").empty() ? text : std::format("{}\n{}", title.text(), text);
}

// Decodes an attached file from base64. Returns nothing unless the file holds text.
std::optional<std::string> decoded_text(std::string_view media_type, std::string_view base64) {
  const bool is_text = media_type.starts_with("text/") || media_type.starts_with("application/json");
  std::string bytes = is_text ? from_base64(base64) : "";
  return is_text && text::is_utf8(bytes) ? std::optional(std::move(bytes)) : std::nullopt;
}

// Reads an attached file in Anthropic's form.
std::string read_document(const Field& document) {
  const Field source = document["source"];
  const std::string type = source["type"].text_or("");
  std::optional<std::string> text;
  if (type == "text") text = source["data"].text_or("");
  if (type == "content") text = read_content(source["content"]);
  if (type == "base64") text = decoded_text(source["media_type"].text_or(""), source["data"].text_or(""));
  return titled(document["title"], titled(document["context"], text.value_or(note_for("document"))));
}

// Reads an attached file in OpenAI's form, whose bytes are in a data URL.
std::string read_file(const Field& file) {
  constexpr std::string_view kScheme = "data:";
  constexpr std::string_view kEncoding = ";base64,";
  const std::string url = file["file_data"].text_or("");
  const std::size_t data = url.starts_with(kScheme) ? url.find(kEncoding) : std::string::npos;
  std::optional<std::string> text;
  if (data != std::string::npos) {
    text = decoded_text(std::string_view(url).substr(kScheme.size()),
                        std::string_view(url).substr(data + kEncoding.size()));
  }
  return titled(file["filename"], text.value_or(note_for("file")));
}

}  // namespace

std::string note_for(std::string_view type) {
  const bool is_image = type.find("image") != std::string_view::npos;
  std::string name(is_image ? "image" : type.substr(0, 60));
  std::erase_if(name, [](unsigned char c) { return std::isalnum(c) == 0 && c != '_'; });
  return std::format("[Left out: {}, which this model cannot read.]", name);
}

void append_line(std::string& text, const std::string& part) {
  if (!text.empty()) text += '\n';
  text += part;
}

std::string read_part(const Field& part) {
  Budget::check();
  if (part.json().is_string()) return part.text();
  const std::string type = part["text"] ? "text" : part["type"].text();
  if (type == "text" || type.ends_with("_text")) return part["text"].text();
  if (type == "refusal") return part["refusal"].text_or("");
  if (type == "document") return read_document(part);
  if (type == "file") return read_file(part["file"]);
  if (type == "input_file") return read_file(part);
  if (type == "search_result")
    return titled(part["title"], titled(part["source"], read_content(part["content"])));
  return note_for(type);
}

std::string read_content(const Field& content) {
  if (content && content.json().is_object())
    return content["type"] ? read_part(content) : dump_json(content.json());
  if (!content || !content.json().is_array()) return content.text_or("");
  std::string text;
  for (const Field& part : content.items(kMaxMessages)) append_line(text, read_part(part));
  return text;
}

}  // namespace millrace::api
