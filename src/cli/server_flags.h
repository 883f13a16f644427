#pragma once

#include "bench/client.h"
#include "cli/program.h"

namespace millrace::cli {

// The flags of every command that talks to a running server.
inline void add_server_flags(CLI::App& command, bench::ServerAddress& address) {
  command.add_option("--url", address.url, "The server")->envname("MILLRACE_URL")->capture_default_str();
  command.add_option("--api-key", address.api_key,
                     "Its key; $MILLRACE_API_KEY keeps it out of the process list");
  command.add_option("--ca-file", address.ca_file, "A PEM certificate to trust for HTTPS")
      ->check(CLI::ExistingFile);
}

}  // namespace millrace::cli
