#include "store/segment_file.h"

#include <openssl/evp.h>
#include <openssl/hmac.h>
#include <openssl/rand.h>

#include <cinttypes>
#include <cstring>

#include "base/error.h"

namespace millrace::store {
namespace {

// Raise this whenever the files or the bytes of a layer change. It is part of every file's name and key.
constexpr int kVersion = 1;
constexpr int kMostLayers = 4096;
constexpr int kNonceBytes = 12;
constexpr int kTagBytes = 16;
constexpr std::size_t kSealBytes = kNonceBytes + kTagBytes;

// Encrypts or decrypts one layer in place, with AES-256-GCM. `text` ends with its nonce and its tag. Each
// layer of each segment has a key of its own, so bytes that are moved to another place do not decrypt.
bool crypt(const wire::Key& cluster_key, SegmentName name, int layer, std::string& text, bool encrypts) {
  const std::string purpose =
      std::format("millrace kv {} {:x} {:x} {}", kVersion, name.high, name.low, layer);
  wire::Key key{};
  auto* bytes = reinterpret_cast<unsigned char*>(text.data());
  const auto size = static_cast<int>(text.size() - kSealBytes);
  unsigned char* nonce = bytes + size;
  unsigned char* tag = nonce + kNonceBytes;
  const std::unique_ptr<EVP_CIPHER_CTX, decltype(&EVP_CIPHER_CTX_free)> owned(EVP_CIPHER_CTX_new(),
                                                                              EVP_CIPHER_CTX_free);
  EVP_CIPHER_CTX* cipher = owned.get();
  int written = 0;
  return HMAC(EVP_sha256(), cluster_key.data(), static_cast<int>(cluster_key.size()),
              reinterpret_cast<const unsigned char*>(purpose.data()), purpose.size(), key.data(),
              nullptr) != nullptr &&
         (!encrypts || RAND_bytes(nonce, kNonceBytes) == 1) &&
         EVP_CipherInit_ex(cipher, EVP_aes_256_gcm(), nullptr, key.data(), nonce, encrypts ? 1 : 0) == 1 &&
         EVP_CipherUpdate(cipher, bytes, &written, bytes, size) == 1 &&
         (encrypts || EVP_CIPHER_CTX_ctrl(cipher, EVP_CTRL_AEAD_SET_TAG, kTagBytes, tag) == 1) &&
         EVP_CipherFinal_ex(cipher, nonce, &written) == 1 &&
         (!encrypts || EVP_CIPHER_CTX_ctrl(cipher, EVP_CTRL_AEAD_GET_TAG, kTagBytes, tag) == 1);
}

}  // namespace

std::string FileKey::file_name() const {
  return std::format("{:016x}{:016x}-{}-{}.kv{}", name.high, name.low, begin_layer, end_layer, kVersion);
}

std::optional<FileKey> FileKey::parse(const std::string& file_name) {
  FileKey key;
  // A failed conversion needs no check, since the name is compared with the one that the numbers give.
  // NOLINTNEXTLINE(bugprone-unchecked-string-to-number-conversion)
  std::sscanf(file_name.c_str(), "%16" SCNx64 "%16" SCNx64 "-%4d-%4d", &key.name.high, &key.name.low,
              &key.begin_layer, &key.end_layer);
  const bool is_sensible = key.begin_layer >= 0 && !key.layers().empty() && key.end_layer <= kMostLayers;
  return is_sensible && key.file_name() == file_name ? std::optional(key) : std::nullopt;
}

std::uint64_t file_bytes(const SegmentBytes& bytes) {
  return bytes.size() + bytes.layers.size() * (sizeof(std::uint32_t) + kSealBytes);
}

void write_segment(Disk& disk, const wire::Key& key, SegmentName name, SegmentBytes bytes) {
  const FileKey file{name, bytes.first_layer, bytes.range().end};
  std::string header;
  for (int layer = file.begin_layer; std::string& text : bytes.layers) {
    text.append(kSealBytes, 0);
    if (!crypt(key, name, layer++, text, true)) throw Error("cannot encrypt a segment");
    const auto size = static_cast<std::uint32_t>(text.size());
    header.append(reinterpret_cast<const char*>(&size), sizeof size);
  }
  bytes.layers.insert(bytes.layers.begin(), std::move(header));
  disk.write(file.file_name(), bytes.layers);
}

SegmentBytes read_segment(const Disk& disk, const wire::Key& key, const FileKey& file, std::uint64_t size,
                          LayerRange layers, std::uint64_t most_bytes) {
  const std::string file_name = file.file_name();
  std::vector<std::uint32_t> sizes(file.layers().size());
  std::uint64_t offset = std::span(sizes).size_bytes();
  std::memcpy(sizes.data(), disk.read(file_name, 0, offset).data(), offset);

  SegmentBytes bytes{layers.begin};
  std::uint64_t total = 0;
  for (int layer = file.begin_layer; layer < layers.end; offset += sizes[layer++ - file.begin_layer]) {
    if (layer < layers.begin) continue;
    const std::uint32_t sealed = sizes[layer - file.begin_layer];
    total += sealed;
    if (total > most_bytes && !bytes.layers.empty()) break;
    if (sealed < kSealBytes || offset + sealed > size) throw Error("{} is damaged", file_name);
    std::string& text = bytes.layers.emplace_back(disk.read(file_name, offset, sealed));
    if (!crypt(key, file.name, layer, text, false))
      throw Error("{} is damaged, or was written with another token", file_name);
    text.resize(sealed - kSealBytes);
  }
  return bytes;
}

}  // namespace millrace::store
