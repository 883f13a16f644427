#pragma once

#include <map>
#include <string>

#include "api/models.h"

// What clients send for a batch. Any thread may call these.
namespace millrace::api {

struct FormPart {
  std::string filename;
  std::string_view bytes;
};

// The parts of a multipart/form-data body, by name. Throws Refusal.
std::map<std::string, FormPart> read_form(std::string_view content_type, std::string_view body);

struct BatchLine {
  std::int64_t number = 0;  // The line's number in its file, counted from 1.
  std::string custom_id;
  std::string body;
};

struct BatchFault {
  std::int64_t line = 0;  // The number of the faulty line, or 0 for the file as a whole.
  std::string code;
  std::string message;
};

void add_error(Json& batch, const BatchFault& fault);  // Adds `fault` to the batch's list of errors.

// A batch's input file, parsed. The batch runs only if the file has no fault.
struct BatchInput {
  std::string model;
  std::vector<BatchLine> lines;
  std::vector<BatchFault> faults;  // The first few faults that were found.
};

// `resolve` gives a model's own name for what a line calls it, or throws Refusal.
BatchInput read_batch_input(std::string bytes, const std::string& endpoint,
                            const std::function<std::string(const std::string&)>& resolve);

}  // namespace millrace::api
