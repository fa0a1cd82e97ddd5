name: softverbs
description: Run RDMA programs with no adapter, and check their verbs calls
branding:
  icon: share-2
  color: blue

inputs:
  run:
    description: Shell commands to run under `softverbs check`. Without them, the action only puts `softverbs` on the PATH.
    required: false
  options:
    description: More options for `softverbs check`, separated by white space, such as `--profile mlx5 --shake`
    required: false
  require:
    description: What must happen for the step to pass, as for `--require`
    required: false
    default: traffic

runs:
  using: composite
  steps:
    - name: Install softverbs
      shell: bash
      run: '"$GITHUB_ACTION_PATH/.github/action/install.sh"'
      env:
        ACTION_REPOSITORY: ${{ github.action_repository }}
        ACTION_REF: ${{ github.action_ref }}

    - name: Run under softverbs check
      if: inputs.run != ''
      shell: bash
      run: '"$GITHUB_ACTION_PATH/.github/action/check.sh"'
      env:
        INPUT_RUN: ${{ inputs.run }}
        INPUT_OPTIONS: ${{ inputs.options }}
        INPUT_REQUIRE: ${{ inputs.require }}
