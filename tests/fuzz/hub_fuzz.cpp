#include "base/error.h"
#include "base/text.h"
#include "import/hub.h"
#include "import/hub_replies.h"
#include "import/variant.h"
#include "model/gguf.h"
#include "target.h"

namespace millrace::fuzz {

// A name as a user types it, the headers of a reply, an empty line, and a listing.
std::vector<std::string> seeds() {
  const std::string listing = R"(

{"sha": "c0ffee0000000000000000000000000000000000", "siblings": [{"rfilename": "config.json"}, {"rfilename": "../x"},
 {"rfilename": "Q8_0/tiny-Q8_0-00001-of-00002.gguf"}, {"rfilename": "tiny-Q4_K_M.gguf"}, {"rfilename": "mtp-tiny.gguf"}]})";
  return {
      "hf.co/acme/tiny@main:Q8_0\nETag: W/\"ab\"\nContent-Length: 7\nRetry-After: Fri, 01 Jan 2027 00:00:00 "
      "GMT" +
          listing,
      "acme/tiny\nX-Linked-Etag: \"ab\"\nX-Linked-Size: 9\nRateLimit: "
      "\"resolvers\";r=0;t=3\nX-Error-Message: no" +
          listing};
}

void feed(std::string_view bytes) {
  const std::size_t gap = std::min(bytes.find("\n\n"), bytes.size());
  const std::vector<std::string_view> lines = split(bytes.substr(0, gap), '\n');
  const import::HubName name =
      import::parse_hub_name(lines.empty() ? "" : lines[0]).value_or(import::HubName{"a/b"});
  MILLRACE_CHECK(import::repository_folder(name).parent_path() == import::hub_cache_directory());

  import::HttpResponse response{.status = 429};
  for (const std::string_view line : lines) response.add_header(line);
  MILLRACE_CHECK(response.asked_wait_s() >= 0 && printable(response.trouble()) == response.trouble());
  response.status = 200;
  import::RemoteFile file;
  import::read_file_head(response, file);

  const import::HubListing listing = import::read_listing(bytes.substr(gap), "listing");
  for (const std::string& part :
       model::split_names(import::choose_gguf(listing.files, name.variant, "", "hub")))
    MILLRACE_CHECK(import::stays_inside(part));
}

}  // namespace millrace::fuzz
