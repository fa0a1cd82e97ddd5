# Pushing a tag such as v1.2.3 publishes the files of `cargo xtask dist` as a GitHub release.
name: Release
on:
  push:
    tags: ["v[0-9]+.[0-9]+.[0-9]+*"]

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Check that the tag is the crate's version
        run: test "v$(cargo pkgid | sed 's/.*[#@]//')" = "$GITHUB_REF_NAME"
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: cargo xtask dist
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: target/dist
          if-no-files-found: error

  try:
    needs: build
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 10
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: dist
      - name: Install the wheel and a stock program
        run: |
          sudo apt-get update
          sudo apt-get install -y ibverbs-utils
          python3 -m venv venv
          venv/bin/pip install --no-index --find-links . softverbs
      - name: Run a ping-pong
        run: |
          venv/bin/softverbs run --netdev lo --require traffic -- bash -ec '
            ibv_rc_pingpong -g 1 -c &
            until ss -ltn | grep -q :18515; do sleep 0.1; done
            ibv_rc_pingpong -g 1 -c localhost
            wait "$!"'

  publish:
    needs: try
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: dist
      - run: >
          gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --verify-tag
          --notes "CHANGELOG.md says what to know when you upgrade." ./*
        env:
          GH_TOKEN: ${{ github.token }}
