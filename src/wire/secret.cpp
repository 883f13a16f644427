#include "wire/secret.h"

#include <openssl/core_names.h>
#include <openssl/kdf.h>
#include <openssl/params.h>
#include <openssl/rand.h>

#include <memory>

#include "base/error.h"
#include "base/system.h"
#include "base/text.h"

namespace millrace::wire {

fs::path token_file() { return state_directory() / "token"; }

std::optional<std::string> find_token() {
  const auto variable = environment("MILLRACE_TOKEN");
  if (!variable && !fs::exists(token_file())) return std::nullopt;
  std::string token(trim(variable ? *variable : read_text(token_file(), 4096)));
  if (token.size() < 16) {
    throw InputError("{}: the token has {} characters and needs 16 or more",
                     variable ? "MILLRACE_TOKEN" : token_file().string(), token.size());
  }
  return token;
}

std::string require_token() {
  if (auto token = find_token()) return *token;
  throw InputError("set MILLRACE_TOKEN to the cluster's token, which `millrace serve` shows when it starts");
}

std::string create_token() {
  std::string token = std::format("{:016x}{:016x}", random_id(), random_id());
  write_file(token_file(), token + "\n", 0600);
  return token;
}

Key stretch(const std::string& token) {
  // Both ends need the key before they exchange a byte, so the salt is fixed. Changing any of these values
  // changes the protocol.
  std::string salt = "millrace cluster key 1";
  std::string password = token;
  std::uint32_t memory_kib = 19 << 10;
  std::uint32_t passes = 2;
  const OSSL_PARAM parameters[] = {
      OSSL_PARAM_construct_octet_string(OSSL_KDF_PARAM_PASSWORD, password.data(), password.size()),
      OSSL_PARAM_construct_octet_string(OSSL_KDF_PARAM_SALT, salt.data(), salt.size()),
      OSSL_PARAM_construct_uint32(OSSL_KDF_PARAM_ARGON2_MEMCOST, &memory_kib),
      OSSL_PARAM_construct_uint32(OSSL_KDF_PARAM_ITER, &passes), OSSL_PARAM_construct_end()};
  const std::unique_ptr<EVP_KDF, decltype(&EVP_KDF_free)> argon2(EVP_KDF_fetch(nullptr, "ARGON2ID", nullptr),
                                                                 EVP_KDF_free);
  const std::unique_ptr<EVP_KDF_CTX, decltype(&EVP_KDF_CTX_free)> context(EVP_KDF_CTX_new(argon2.get()),
                                                                          EVP_KDF_CTX_free);
  Key key{};
  if (!context || EVP_KDF_derive(context.get(), key.data(), key.size(), parameters) != 1) {
    throw Error("this OpenSSL cannot run Argon2id; version 3.2 or later is needed");
  }
  return key;
}

std::uint64_t random_id() {
  std::uint64_t id = 0;
  if (RAND_bytes(reinterpret_cast<unsigned char*>(&id), sizeof id) != 1) throw Error("no random numbers");
  return id;
}

}  // namespace millrace::wire
