# Builds the packages for each platform, and keeps them with the run. It publishes nothing.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    strategy:
      fail-fast: false
      matrix:
        # Linux builds run in Debian 12, whose glibc is older than the runners'.
        include:
          - { platform: linux-x86_64, runner: ubuntu-24.04, container: "rust:1.95-bookworm" }
          - { platform: linux-arm64, runner: ubuntu-24.04-arm, container: "rust:1.95-bookworm" }
          - { platform: macos-x86_64, runner: macos-15-intel, container: "" }
          - { platform: macos-arm64, runner: macos-15, container: "" }
    runs-on: ${{ matrix.runner }}
    container: ${{ matrix.container }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - if: runner.os == 'Linux'
        run: tests/install-debian python3-venv && git config --global --add safe.directory "$PWD"
      - run: rustup toolchain install 1.95 --profile minimal --component llvm-tools && rustup default 1.95
      - run: packaging/build
      - name: Install the wheel and run it
        run: |
          python3 -m venv "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install --no-index target/packages/*.whl
          "$RUNNER_TEMP/venv/bin/crawlgate" --version
      - uses: actions/upload-artifact@v5
        with:
          name: crawlgate-${{ matrix.platform }}
          path: target/packages
          if-no-files-found: error
