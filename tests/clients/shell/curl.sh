#!/bin/sh
exec curl --silent --show-error --compressed "$@"
