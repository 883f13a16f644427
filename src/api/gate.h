#pragma once

#include <map>
#include <string>
#include <unordered_map>

#include "api/http.h"
#include "api/options.h"

namespace millrace::api {

// Who has sent a request.
struct Caller {
  // The name of the caller's key. On a server without keys, it names another user of the server's machine. It
  // is empty for the server's own key or user.
  std::string name;
  // Tells the callers of two servers apart where their names are the same. For a key it is the key's hash.
  std::string credential;
  bool is_admin = false;  // An admin may change the models, and see what others have used.
};

// The credential of those whom --allow-unauthenticated lets in.
inline constexpr std::string_view kAnybody = "anybody";

// Decides who may use the server, by the keys as they were when it was made. Any thread may use it.
class Gate {
 public:
  explicit Gate(const Options& options);  // Throws InputError for a bad file of keys.

  // Throws Refusal unless the request carries an API key, where there are any, and was not made by a web page
  // of a site that --cors-origin does not name.
  [[nodiscard]] Caller identify(const HttpHead& head) const;
  // Whether a caller with this name could be let in. If `credential` is given, the caller must have that too.
  [[nodiscard]] bool knows(const std::string& name, const std::optional<std::string>& credential) const;

  // Throws InputError for what can only be a mistake when a server starts: a file without keys, or an admin
  // without one.
  void check_at_start() const;

 private:
  [[nodiscard]] const Caller* find_key(std::string_view secret) const;
  [[nodiscard]] Caller without_key(std::optional<uid_t> local_user) const;

  const Options options_;
  std::unordered_map<std::string, Caller> by_credential_;
  std::multimap<std::string, std::string> credentials_;  // The credentials that belong to each name.
};

// Whether a browser is asking for a named origin's permission to send a request, which it does without the
// key.
bool is_allowed_preflight(const HttpHead& head, const Options& options);
// Returns the CORS headers as whole lines, or nothing unless --cors-origin names the request's origin.
std::string cors_headers(const HttpHead& head, const Options& options);

}  // namespace millrace::api
