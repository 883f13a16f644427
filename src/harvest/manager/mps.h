#pragma once

#include <sys/types.h>

#include <span>

// Whether NVIDIA's Multi-Process Service (MPS) is running, through which several processes share one context
// on a GPU.
namespace millrace::harvest {

bool mps_is_running();

// Has the service end these clients' work, after which they can be killed without harm to the others. Returns
// whether it could be asked.
bool terminate_mps_clients(std::span<const pid_t> clients);

}  // namespace millrace::harvest
