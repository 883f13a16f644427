#include "api/batches/upload.h"
#include "api/http.h"
#include "base/error.h"
#include "target.h"

namespace millrace::fuzz {

// A Content-Type on the first line, and then an upload whose file is a batch.
std::vector<std::string> seeds() {
  const std::string line =
      R"({"custom_id":"é","method":"POST","url":"/v1/completions","body":{"model":"m","prompt":[1,2]}})";
  const std::string start =
      "--cut\r\nContent-Disposition: form-data; name=purpose\r\n\r\nbatch\r\n--cut\r\n"
      "content-disposition: form-data; name=\"file\"; filename=\"a;b.jsonl\"\r\n"
      "Content-Type: text/plain\r\n\r\n";
  std::string wide = "\xff\xfe";  // As UTF-16.
  for (const char letter : std::string_view(R"({"custom_id":"1","body":{}})")) wide += {letter, '\0'};
  return {"multipart/form-data; boundary=cut\n" + start + "\xef\xbb\xbf" + line + "\r\n\n" + line +
              "\r\n--cut--\r\n",
          "multipart/form-data; charset=utf-8; boundary=\"cut\"\n" + start + wide + "\r\n--cut--"};
}

void feed(std::string_view bytes) try {
  const std::size_t end = std::min(bytes.find('\n'), bytes.size());
  const auto resolve = [](const std::string& name) {
    return name.size() < 2 ? "m" : throw api::Refusal(404, "model_not_found", "There is no such model.");
  };
  for (const auto& [name, part] :
       api::read_form(bytes.substr(0, end), bytes.substr(std::min(end + 1, bytes.size())))) {
    const api::BatchInput input = api::read_batch_input(std::string(part.bytes), "/v1/completions", resolve);
    MILLRACE_CHECK(!input.lines.empty() || !input.faults.empty());
  }
} catch (const api::Refusal& refusal) {
  throw InputError("{}", refusal.what());
}

}  // namespace millrace::fuzz
