#pragma once

#include <string>

namespace millrace::api {

struct Dashboard {
  std::string html;     // Whole: it loads nothing but /cluster.
  std::string headers;  // A content security policy that lets only its own script run.
};

const Dashboard& dashboard();

}  // namespace millrace::api
