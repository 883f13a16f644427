#pragma once

#include <map>

#include "api/request.h"

namespace millrace::api {

// What the client calls a tool that the model knows as a plain function.
struct ClientTool {
  enum class Kind {
    kFunction,
    kCustom,  // A tool whose input is a single text.
    kSearch,  // The tool with which the client finds tools whose loading it has deferred.
  };

  std::string name;
  std::string space;
  Kind kind = Kind::kFunction;
};
using ClientTools = std::map<std::string, ClientTool>;

// `response` is what the reply holds before its first token.
std::unique_ptr<ReplyWriter> response_writer(const Request& request, Json response, ClientTools tools);

}  // namespace millrace::api
