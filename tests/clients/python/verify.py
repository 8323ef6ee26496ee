"""Verifies a key directory and then requests, as JSON on stdin. Prints each verdict."""

import base64
import json
import sys
from types import SimpleNamespace

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from http_message_signatures import (
    HTTPMessageVerifier,
    HTTPSignatureKeyResolver,
    InvalidSignature,
    algorithms,
)

directory, requests = json.load(sys.stdin)


class Keys(HTTPSignatureKeyResolver):
    def resolve_public_key(self, key_id):
        keys = {key["kid"]: key["x"] for key in json.loads(directory["body"])["keys"]}
        return Ed25519PublicKey.from_public_bytes(base64.urlsafe_b64decode(keys[key_id] + "="))


def verdict(message, tag):
    verifier = HTTPMessageVerifier(signature_algorithm=algorithms.ED25519, key_resolver=Keys())
    try:
        return len(verifier.verify(message, expect_tag=tag))
    except InvalidSignature:
        return "invalid"


def get(url, headers):
    return SimpleNamespace(method="GET", url=url, headers=headers)


for url in [directory["url"], "https://other.test/"]:
    answer = SimpleNamespace(status_code=200, headers=directory["headers"], request=get(url, {}))
    print(verdict(answer, "http-message-signatures-directory"))
for request in requests:
    print(verdict(get(request["url"], request["headers"]), "web-bot-auth"))
