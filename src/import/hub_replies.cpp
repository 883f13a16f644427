#include "import/hub_replies.h"

#include <algorithm>

#include "base/error.h"
#include "base/text.h"
#include "model/config.h"
#include "model/digest.h"

namespace millrace::import {

bool stays_inside(std::string_view path) {
  const auto leaves = [](std::string_view step) { return step.empty() || step == "." || step == ".."; };
  return !path.empty() && printable(path) == path && std::ranges::none_of(split(path, '/'), leaves);
}

HubListing read_listing(std::string_view body, const std::string& url) {
  const model::Config json(body, url);
  HubListing listing{json.text("sha")};
  if (!model::is_hex(listing.commit, 40)) json.refuse("sha", "is not a commit");
  for (const model::Config& sibling : json.sections("siblings")) {
    if (std::string file = sibling.text("rfilename"); stays_inside(file))
      listing.files.push_back(std::move(file));
  }
  return listing;
}

bool describes_large_file(const HttpResponse& head) {
  return head.headers.contains("x-linked-etag") && head.headers.contains("x-linked-size");
}

void read_file_head(HttpResponse head, RemoteFile& file) {
  const bool is_large = describes_large_file(head);
  if (!is_large && (head.status != 200 || !head.failure.empty()))
    throw Error("cannot download {}: {}", file.label, head.trouble());
  const double bytes = parse_number(head.headers[is_large ? "x-linked-size" : "content-length"]).value_or(-1);
  if (bytes < 0 || bytes > 1e15) throw Error("cannot download {}: the hub gives no size", file.label);
  file.bytes = static_cast<std::uint64_t>(bytes);
  file.hash = head.headers[head.headers.contains("x-linked-etag") ? "x-linked-etag" : "etag"];
  if (file.hash.starts_with("W/")) file.hash.erase(0, 2);
  std::erase(file.hash, '"');
}

}  // namespace millrace::import
