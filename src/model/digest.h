#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "base/files.h"

struct evp_md_ctx_st;

namespace millrace::model {

class Digest {
 public:
  enum class Kind { kSha256, kSha1 };  // Git, and so the hub, names small files by SHA-1.

  explicit Digest(Kind kind = Kind::kSha256);

  void update(std::string_view bytes);
  void update_from_file(const fs::path& path);
  std::string finish();  // In lower-case hexadecimal. Call it once.

 private:
  std::unique_ptr<evp_md_ctx_st, void (*)(evp_md_ctx_st*)> context_;
};

std::string sha256_of(std::string_view bytes);
std::string sha256_of_file(const fs::path& path);

// Whether `text` is exactly `digits` lower-case hexadecimal digits.
bool is_hex(std::string_view text, std::size_t digits);

}  // namespace millrace::model
