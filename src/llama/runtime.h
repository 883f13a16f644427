#pragma once

#include <ggml-backend.h>

#include <filesystem>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

// llama.cpp's process-wide state. Any thread may call these, and more than once.
namespace millrace::llama {

std::string_view version();

// Sends llama.cpp's messages to our log and loads the CPU back end. Throws Error if there is none.
void start();
// Also loads every GPU back end that lies beside the libraries. Returns why any of them has no device to
// offer.
const std::vector<std::string>& start_gpus();

// One of ggml's optional functions, or null. A back end that is loaded at run time cannot be linked to.
template <typename Function>
Function backend_function(ggml_backend_dev_t device, const char* name) {
  return reinterpret_cast<Function>(
      ggml_backend_reg_get_proc_address(ggml_backend_dev_backend_reg(device), name));
}

// The first error that llama.cpp has logged on this thread since the last call. Its functions report a
// failure by returning null, and only the log says why.
std::string take_logged_error();

// llama.cpp aborts, or worse, on some bad files. This tries `work` in a child process, and throws InputError
// naming `file` if that dies or hangs. Exceptions are left for the caller to meet when it does the work
// itself.
void require_survival(const std::string& file, const std::function<void()>& work);

}  // namespace millrace::llama
