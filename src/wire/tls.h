#pragma once

#include <openssl/types.h>

#include <string>

#include "wire/secret.h"

namespace millrace::wire {

// Makes a connection speak only TLS 1.3 with `key`, which must outlive it. The key is mixed with an ephemeral
// exchange, so a token that leaks later does not decrypt recorded traffic. A client announces `purpose`,
// unencrypted but authenticated, and a server stores what was announced in `purpose`. That string must
// outlive the handshake.
void require_key(SSL* connection, const Key& key, bool is_server, std::string& purpose);

// Whether the finished handshake was authenticated by the key.
bool used_key(const SSL* connection);

// Whether an OpenSSL error from a handshake means that the two ends hold different keys.
bool is_key_mismatch(unsigned long error);

}  // namespace millrace::wire
