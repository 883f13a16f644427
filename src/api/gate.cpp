#include "api/gate.h"

#include <arpa/inet.h>
#include <openssl/crypto.h>
#include <openssl/evp.h>
#include <openssl/sha.h>

#include <algorithm>
#include <array>

#include "base/system.h"
#include "base/text.h"

namespace millrace::api {
namespace {

const unsigned char* bytes(std::string_view text) {
  return reinterpret_cast<const unsigned char*>(text.data());
}

// Compares digests, so that the time taken tells nothing of the key, not even its length.
bool same_secret(std::string_view given, std::string_view key) {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> a{};
  std::array<unsigned char, SHA256_DIGEST_LENGTH> b{};
  SHA256(bytes(given), given.size(), a.data());
  SHA256(bytes(key), key.size(), b.data());
  return CRYPTO_memcmp(a.data(), b.data(), a.size()) == 0;
}

std::string basic_password(std::string_view base64) {
  std::string pair(base64.size(), '\0');
  const int length = EVP_DecodeBlock(reinterpret_cast<unsigned char*>(pair.data()), bytes(base64),
                                     static_cast<int>(base64.size()));
  pair.resize(std::max(length, 0));
  pair.erase(pair.find_last_not_of('\0') + 1);  // Padding.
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
  if (head.method == "GET" && head.fetch_mode == "navigate") return false;  // A link to the dashboard.
  if (!head.fetch_site.empty()) return head.fetch_site != "same-origin" && head.fetch_site != "none";
  const std::string origin = lower(head.origin);
  return !origin.empty() && origin != "http://" + lower(head.host) && origin != "https://" + lower(head.host);
}

bool comes_from_named_origin(const HttpHead& head, const Options& options) {
  return std::ranges::count(options.cors_origins, lower(head.origin)) > 0;
}

// Every key is compared, so that the time taken does not tell which one matched.
const ApiKey* find_key(std::string_view given, const Options& options) {
  const ApiKey* found = nullptr;
  for (const ApiKey& key : options.keys) found = same_secret(given, key.secret) ? &key : found;
  return found;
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

void check_admin(const std::string& key_name, const Options& options) {
  if (options.keys.empty() ? !options.allow_unauthenticated
                           : key_name.empty() || std::ranges::count(options.admins, key_name) > 0)
    return;
  throw Refusal(403, "not_an_admin",
                "Only the server's --api-key, or a key that its --admin names, may change the models.");
}

std::string check_access(const HttpHead& head, const Options& options) {
  const ApiKey* key = nullptr;
  if (!options.keys.empty()) {
    const std::string_view header = head.authorization;
    const std::size_t space = std::min(header.find(' '), header.size());
    const std::string scheme = lower(header.substr(0, space));
    const std::string_view credential = trim(header.substr(space));
    // A browser never adds either of these by itself, so whoever sent it knows the key.
    for (const std::string_view given :
         {scheme == "bearer" ? credential : "", std::string_view(head.api_key)}) {
      if (const ApiKey* sent = find_key(given, options)) return sent->name;
    }
    if (scheme == "basic") key = find_key(basic_password(credential), options);
    if (key == nullptr) {
      throw Refusal(401, "invalid_api_key",
                    "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY' or 'x-api-key: "
                    "KEY', or in a "
                    "browser as the password, with any user name.");
    }
  } else if (!options.allow_unauthenticated && !names_this_machine(head.host, options)) {
    throw Refusal(
        403, "unknown_host",
        "Without an API key this server answers only to localhost and to its address. Start it with "
        "--api-key or --allow-unauthenticated to reach it by another name.");
  }
  if (comes_from_another_site(head) && !comes_from_named_origin(head, options))
    throw Refusal(
        403, "cross_site_request",
        "Requests made by the pages of other sites are refused, unless --cors-origin names the site.");
  return key != nullptr ? key->name : "";
}

}  // namespace millrace::api
