#!/bin/bash
# The action's second step. The inputs arrive as variables, so that no shell parses the options.
set -euo pipefail

read -r -a options <<<"${INPUT_OPTIONS//[$'\r\n']/ }"
exec softverbs check --require "$INPUT_REQUIRE" "${options[@]}" -- bash -eo pipefail -c "$INPUT_RUN"
