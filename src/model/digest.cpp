#include "model/digest.h"

#include <openssl/evp.h>

#include <array>

#include "base/error.h"
#include "model/input_file.h"

namespace millrace::model {

Digest::Digest(Kind kind) : context_(EVP_MD_CTX_new(), EVP_MD_CTX_free) {
  const EVP_MD* algorithm = kind == Kind::kSha256 ? EVP_sha256() : EVP_sha1();
  if (!context_ || EVP_DigestInit_ex(context_.get(), algorithm, nullptr) != 1) {
    throw Error("OpenSSL cannot compute hashes");
  }
}

void Digest::update(std::string_view bytes) {
  MILLRACE_CHECK(EVP_DigestUpdate(context_.get(), bytes.data(), bytes.size()) == 1);
}

void Digest::update_from_file(const fs::path& path) {
  const InputFile file(path);
  std::string chunk;
  for (std::uint64_t offset = 0; offset < file.size(); offset += chunk.size()) {
    chunk.resize(std::min(kChunkBytes, file.size() - offset));
    file.read(offset, chunk);
    update(chunk);
  }
}

std::string Digest::finish() {
  std::array<unsigned char, EVP_MAX_MD_SIZE> bytes{};
  unsigned size = 0;
  MILLRACE_CHECK(EVP_DigestFinal_ex(context_.get(), bytes.data(), &size) == 1);
  std::string hex;
  for (unsigned i = 0; i < size; ++i) hex += std::format("{:02x}", bytes[i]);
  return hex;
}

std::string sha256_of(std::string_view bytes) {
  Digest digest;
  digest.update(bytes);
  return digest.finish();
}

std::string sha256_of_file(const fs::path& path) {
  Digest digest;
  digest.update_from_file(path);
  return digest.finish();
}

bool is_hex(std::string_view text, std::size_t digits) {
  return text.size() == digits && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

}  // namespace millrace::model
