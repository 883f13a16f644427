#include "api/gate.h"

#include <arpa/inet.h>
#include <unistd.h>

#include <algorithm>

#include "api/base64.h"
#include "api/keys.h"
#include "base/error.h"
#include "base/system.h"
#include "base/text.h"
#include "model/digest.h"

namespace millrace::api {
namespace {

constexpr std::string_view kLocalUserPrefix = "uid:";

std::string basic_password(std::string_view base64) {
  const std::string pair = from_base64(base64);
  const std::size_t colon = pair.find(':');
  return colon == std::string::npos ? "" : pair.substr(colon + 1);
}

// A page can point its own name at this machine (DNS rebinding), but cannot have one of these names.
bool names_this_machine(std::string_view host_header, const Options& options) {
  if (host_header.empty() || host_header.starts_with('[')) return true;
  const std::string name = lower(host_header.substr(0, host_header.find(':')));
  in_addr address{};
  return inet_pton(AF_INET, name.c_str(), &address) == 1 || name == "localhost" ||
         name.ends_with(".localhost") || name == lower(options.host) || name == lower(host_name());
}

bool comes_from_another_site(const HttpHead& head) {
  // A link to the dashboard may be followed from any site.
  if (head.method == "GET" && head.fetch_mode == "navigate") return false;
  if (!head.fetch_site.empty()) return head.fetch_site != "same-origin" && head.fetch_site != "none";
  const std::string origin = lower(head.origin);
  return !origin.empty() && origin != "http://" + lower(head.host) && origin != "https://" + lower(head.host);
}

bool comes_from_named_origin(const HttpHead& head, const Options& options) {
  return std::ranges::count(options.cors_origins, lower(head.origin)) > 0;
}

}  // namespace

bool is_allowed_preflight(const HttpHead& head, const Options& options) {
  return head.method == "OPTIONS" && comes_from_named_origin(head, options);
}

std::string cors_headers(const HttpHead& head, const Options& options) {
  if (!comes_from_named_origin(head, options)) return {};
  const std::string lines = "Vary: Origin\r\nAccess-Control-Allow-Origin: " + head.origin + "\r\n";
  if (head.method != "OPTIONS") return lines + "Access-Control-Expose-Headers: Retry-After\r\n";
  return lines + "Access-Control-Allow-Methods: GET, POST, DELETE\r\nAccess-Control-Allow-Headers: " +
         printable(head.requested_headers) +
         "\r\nAccess-Control-Allow-Private-Network: true\r\nAccess-Control-Max-Age: 600\r\n";
}

Gate::Gate(const Options& options) : options_(options) {
  std::vector<ApiKey> keys =
      options.api_keys.empty() ? std::vector<ApiKey>() : read_api_keys(options.api_keys);
  if (!options.api_key.empty()) keys.push_back({"", options.api_key});
  for (const auto& [name, secret] : keys) {
    const std::string hash = model::sha256_of(secret);
    by_credential_.try_emplace(hash, name, hash,
                               name.empty() || std::ranges::count(options.admins, name) > 0);
    credentials_.emplace(name, hash);
  }
}

void Gate::check_at_start() const {
  if (!options_.api_keys.empty() && credentials_.size() == credentials_.count(""))
    throw InputError("{} holds no key; write a line 'NAME KEY' for each user", options_.api_keys.string());
  for (const std::string& name : options_.admins) {
    if (!credentials_.contains(name))
      throw InputError("--admin: no line of --api-keys has the name '{}'", printable(name));
  }
}

// Only the secret's hash is compared, so the time that this takes tells nothing of any key.
const Caller* Gate::find_key(std::string_view secret) const {
  const auto found = by_credential_.find(model::sha256_of(secret));
  return found == by_credential_.end() ? nullptr : &found->second;
}

Caller Gate::without_key(std::optional<uid_t> local_user) const {
  if (options_.allow_unauthenticated) return {"", std::string(kAnybody)};
  if (local_user == geteuid() || local_user == 0) return {.is_admin = true};
  return {std::string(kLocalUserPrefix) + (local_user ? std::to_string(*local_user) : "unknown")};
}

bool Gate::knows(const std::string& name, const std::optional<std::string>& credential) const {
  if (!options_.has_keys()) {
    const std::string own = without_key(geteuid()).credential;
    return (name.empty() || name.starts_with(kLocalUserPrefix)) && credential.value_or(own) == own;
  }
  const auto [first, last] = credentials_.equal_range(name);
  return std::any_of(first, last,
                     [&](const auto& key) { return credential.value_or(key.second) == key.second; });
}

Caller Gate::identify(const HttpHead& head) const {
  Caller caller = without_key(head.local_user);
  if (options_.has_keys()) {
    const std::string_view header = head.authorization;
    const std::size_t space = std::min(header.find(' '), header.size());
    const std::string scheme = lower(header.substr(0, space));
    const std::string_view secret = trim(header.substr(space));
    // A browser never adds either of these by itself, so whoever sent it knows the key.
    for (const std::string_view given : {scheme == "bearer" ? secret : "", std::string_view(head.api_key)}) {
      if (const Caller* sender = find_key(given)) return *sender;
    }
    const Caller* browser = scheme == "basic" ? find_key(basic_password(secret)) : nullptr;
    if (browser == nullptr) {
      throw Refusal(401, "invalid_api_key",
                    "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY' or 'x-api-key: "
                    "KEY', or in a browser as the password, with any user name.");
    }
    caller = *browser;
  } else if (!options_.allow_unauthenticated && !names_this_machine(head.host, options_)) {
    throw Refusal(
        403, "unknown_host",
        "Without an API key this server answers only to localhost and to its address. Start it with "
        "--api-key or --allow-unauthenticated to reach it by another name.");
  }
  if (comes_from_another_site(head) && !comes_from_named_origin(head, options_))
    throw Refusal(
        403, "cross_site_request",
        "Requests made by the pages of other sites are refused, unless --cors-origin names the site.");
  return caller;
}

}  // namespace millrace::api
