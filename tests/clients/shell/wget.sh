#!/bin/sh
wget --no-verbose --content-on-error --output-document=- "$@"
# 8 is for an error status, which the tests ask for.
status=$?
[ "$status" = 8 ] || exit "$status"
