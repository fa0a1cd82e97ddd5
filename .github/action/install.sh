#!/bin/bash
# The action's first step: puts softverbs on the PATH of the job's later steps.
# A release's tag has a prebuilt tarball. Any other ref is built from the action's own source.
set -euo pipefail

prefix=$RUNNER_TEMP/softverbs-${ACTION_REF//[^[:alnum:].]/-}

download() {
    local release=$GITHUB_SERVER_URL/$ACTION_REPOSITORY/releases/download/$ACTION_REF
    local tarball
    tarball=softverbs-${ACTION_REF#v}-$(uname -m)-linux.tar.gz
    mkdir -p "$prefix"
    cd "$prefix"
    curl --fail --silent --show-error --location --retry 3 --remote-name-all \
        "$release/$tarball" "$release/SHA256SUMS"
    sha256sum --check --ignore-missing SHA256SUMS
    tar -xf "$tarball" --strip-components=1
}

if [ "$(uname -s)" != Linux ]; then
    echo "::error::softverbs runs only on Linux"
    exit 1
elif [ -x "$prefix/bin/softverbs" ]; then
    echo "An earlier step has installed softverbs."
elif [[ $ACTION_REF =~ ^v[0-9]+\.[0-9]+\.[0-9]+ ]]; then
    download
else
    cargo install --locked --path "$GITHUB_ACTION_PATH" --root "$prefix"
fi
echo "$prefix/bin" >>"$GITHUB_PATH"
