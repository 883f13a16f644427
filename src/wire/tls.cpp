#include "wire/tls.h"

#include <openssl/err.h>
#include <openssl/ssl.h>

#include <algorithm>
#include <cstdio>

namespace millrace::wire {
namespace {

int key_slot() {
  static const int slot = SSL_get_ex_new_index(0, nullptr, nullptr, nullptr, nullptr);
  return slot;
}

constexpr std::string_view kIdentity = "millrace";

int purpose_slot() {
  static const int slot = SSL_get_ex_new_index(0, nullptr, nullptr, nullptr, nullptr);
  return slot;
}

std::string& purpose_of(const SSL* connection) {
  return *static_cast<std::string*>(SSL_get_ex_data(connection, purpose_slot()));
}

unsigned supply_key(SSL* connection, const char* identity, unsigned char* out, unsigned room) {
  if (std::string_view(identity).starts_with(kIdentity)) purpose_of(connection) = identity + kIdentity.size();
  const auto& key = *static_cast<const Key*>(SSL_get_ex_data(connection, key_slot()));
  if (room < key.size()) return 0;
  std::ranges::copy(key, out);
  return key.size();
}

unsigned offer_key(SSL* connection, const char* /*hint*/, char* identity, unsigned identity_room,
                   unsigned char* out, unsigned room) {
  std::snprintf(identity, identity_room, "%s%s", std::string(kIdentity).c_str(),
                purpose_of(connection).c_str());
  return supply_key(connection, identity, out, room);
}

}  // namespace

void require_key(SSL* connection, const Key& key, bool is_server, std::string& purpose) {
  SSL_set_ex_data(connection, purpose_slot(), &purpose);
  SSL_set_ex_data(connection, key_slot(), const_cast<Key*>(&key));
  SSL_set_min_proto_version(connection, TLS1_3_VERSION);
  SSL_set_ciphersuites(connection, "TLS_AES_128_GCM_SHA256:TLS_CHACHA20_POLY1305_SHA256");
  SSL_set_num_tickets(connection, 0);
  // No authority is trusted, so a server that answers with a certificate instead of the key is refused.
  if (!is_server) SSL_set_verify(connection, SSL_VERIFY_PEER, nullptr);
  SSL_set_psk_client_callback(connection, offer_key);
  SSL_set_psk_server_callback(connection, supply_key);
}

bool used_key(const SSL* connection) { return SSL_session_reused(connection) == 1; }

bool is_key_mismatch(unsigned long error) {
  const int reason = ERR_GET_REASON(error);
  return reason == SSL_R_BINDER_DOES_NOT_VERIFY || reason == SSL_R_TLSV1_ALERT_DECRYPT_ERROR ||
         reason == SSL_R_SSLV3_ALERT_ILLEGAL_PARAMETER;
}

}  // namespace millrace::wire
