name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

env:
  CARGO_INCREMENTAL: "0"
  CARGO_TERM_COLOR: always

jobs:
  software-drivers:
    name: Lints and tests on lavapipe, SwiftShader and GL
    runs-on: ubuntu-latest
    # Debian 12, because SwiftShader comes from chromium-common, which Ubuntu lacks.
    container: rust:1.95-bookworm
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: rustup component add rustfmt clippy
      # tests/drivers needs it for the current lavapipe and the validation layer.
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - uses: Swatinem/rust-cache@v2
      - run: .ci/run
