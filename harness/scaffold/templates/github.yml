# Checks the goldens. `golden init --ci github` wrote it, and it is yours to edit.
#
# As it stands it needs no GPU: `check` runs the CPU's cells, and simulates the others.
# To run them on your own GPUs too, label each self-hosted runner with its arch, and list
# those labels in the repository variable GOLDEN_RUNNERS, as in ["sm_90"].
name: golden
on:
  pull_request:
  push:
    branches: [main, master]
  workflow_dispatch:
permissions:
  contents: read
defaults:
  run:
    shell: bash
{% if root != "." %}
    working-directory: << root | yaml >>
{% endif %}
env:
  # On a GPU runner, every cell of these must really run.
  BACKENDS: << backends | yaml >>
  PIP_NO_CACHE_DIR: "1"

jobs:
  check:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        arch: << archs | yaml >>
        shard: &shards << shards | yaml >>
        include:
          - arch: << archs[0] | yaml >>
            also: cpu
    env:
      ARCH: ${{ matrix.arch }}
      ALSO: ${{ matrix.also }}
      SHARD: ${{ matrix.shard }}
    steps:
      - &checkout
        uses: actions/checkout@v5
        with:
          persist-credentials: false
      - &python
        uses: actions/setup-python@v6
        with:
          python-version: << python | yaml >>
      - &environment
        name: Make an environment
        run: |
          python -m venv "$RUNNER_TEMP/venv"
          echo "$RUNNER_TEMP/venv/bin" >> "$GITHUB_PATH"
          mkdir "$RUNNER_TEMP/verdicts"
      - &install
        name: Install
        run: |
{% for words in installs %}
          << words | words >>
{% endfor %}
      - &cache
        uses: actions/cache@v4
        with:
          path: ~/.cache/kernel-golden
          key: golden-${{ github.job }}-${{ matrix.arch }}-${{ matrix.shard }}-${{ github.sha }}
          restore-keys: golden-${{ github.job }}-${{ matrix.arch }}-${{ matrix.shard }}-
      - name: Check the cases
        run: |
          pytest -q << cases | words >> --no-golden-capture --golden-model --golden-arch "$ARCH,$ALSO" \
            --golden-shard "$SHARD" --golden-json "$RUNNER_TEMP/verdicts/cases.json"
      - name: Check the captured tests
        if: ${{ !cancelled() }}
        run: |
          golden list --captured --arch "$ARCH,$ALSO" > "$RUNNER_TEMP/tests"
          if [ -s "$RUNNER_TEMP/tests" ]; then
            pytest -q "@$RUNNER_TEMP/tests" --golden-capture --golden-model --golden-arch "$ARCH" \
              --golden-shard "$SHARD" --golden-json "$RUNNER_TEMP/verdicts/tests.json"
          fi
      - &upload-verdicts
        uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: verdicts-${{ github.job }}-${{ strategy.job-index }}
          path: ${{ runner.temp }}/verdicts
          overwrite: true

  # Compiles with no GPU, so that the GPU runners have less to do.
  build:
    # Code from a fork must not reach your own machines.
    if: >-
      ${{ vars.GOLDEN_RUNNERS != ''
      && (github.event_name != 'pull_request' || github.event.pull_request.head.repo.full_name == github.repository) }}
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        arch: ${{ fromJSON(vars.GOLDEN_RUNNERS) }}
        shard: *shards
    env:
      ARCH: ${{ matrix.arch }}
      SHARD: ${{ matrix.shard }}
    steps:
      - *checkout
      - *python
      - *environment
      - *install
      - *cache
      - name: Build
        run: golden build --backend "$BACKENDS" --arch "$ARCH" --shard "$SHARD" -o "$RUNNER_TEMP/bundles/${SHARD%/*}"
      # A refusal fails the build, and the other cells should still run.
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: bundle-${{ matrix.arch }}-${{ strategy.job-index }}
          path: ${{ runner.temp }}/bundles
          overwrite: true

  # Needs only the driver.
  run:
    needs: build
    if: &on-own-runners >-
      ${{ !cancelled() && vars.GOLDEN_RUNNERS != ''
      && (github.event_name != 'pull_request' || github.event.pull_request.head.repo.full_name == github.repository) }}
    runs-on: [self-hosted, "${{ matrix.arch }}"]
    strategy: &each-runner
      fail-fast: false
      matrix:
        arch: ${{ fromJSON(vars.GOLDEN_RUNNERS) }}
    steps:
      - *checkout
      - *python
      - *environment
      - &install-without-compilers
        name: Install without compilers
        run: |
          << bare_install | words >>
      - uses: actions/download-artifact@v5
        with:
          pattern: bundle-${{ matrix.arch }}-*
          merge-multiple: true
          path: ${{ runner.temp }}/bundles
      - name: Run the bundles
        run: |
          status=0
          for bundle in "$RUNNER_TEMP"/bundles/*; do
            golden run "$bundle" -o "$RUNNER_TEMP/results/${bundle##*/}" || status=1
          done
          exit "$status"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: results-${{ matrix.arch }}-bundles
          path: ${{ runner.temp }}/results
          overwrite: true

  # Runs what cannot travel in a bundle, and any cell whose shard was lost. Then it judges all.
  rest:
    needs: run
    if: *on-own-runners
    runs-on: [self-hosted, "${{ matrix.arch }}"]
    strategy: *each-runner
    env:
      ARCH: ${{ matrix.arch }}
    steps:
      - *checkout
      - *python
      - *environment
      - *install
      - uses: actions/download-artifact@v5
        with:
          pattern: results-${{ matrix.arch }}-bundles
          merge-multiple: true
          path: ${{ runner.temp }}/results
      - name: Run the other cases, and judge all
        run: |
          given=()
          if [ -d "$RUNNER_TEMP/results" ]; then given=(--golden-results "$RUNNER_TEMP/results"); fi
          pytest -q << cases | words >> --no-golden-capture --golden-backend "$BACKENDS" --golden-arch "$ARCH" \
            --golden-require ran "${given[@]}" --golden-emit "$RUNNER_TEMP/rest" \
            --golden-json "$RUNNER_TEMP/verdicts/cases.json"
      - name: Run the captured tests
        if: ${{ !cancelled() }}
        run: |
          golden list --captured --arch "$ARCH" > "$RUNNER_TEMP/tests"
          if [ -s "$RUNNER_TEMP/tests" ]; then
            pytest -q "@$RUNNER_TEMP/tests" --golden-capture --golden-json "$RUNNER_TEMP/verdicts/tests.json"
          fi
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: results-${{ matrix.arch }}-rest
          path: ${{ runner.temp }}/rest
          overwrite: true
      - *upload-verdicts

  # It fails if any job has, so it is the one check that a branch needs to require.
  report:
    needs: [check, build, run, rest]
    if: ${{ always() }}
    runs-on: ubuntu-latest
    steps:
      - *checkout
      - *python
      - *environment
      - *install-without-compilers
      - uses: actions/download-artifact@v5
        with:
          pattern: verdicts-*
          path: ${{ runner.temp }}/verdicts
      - name: Report
        env:
          FAILED: ${{ contains(needs.*.result, 'failure') || contains(needs.*.result, 'cancelled') }}
        run: |
          shopt -s globstar
          echo "{\"failed\": $FAILED, \"cells\": []}" > "$RUNNER_TEMP/verdicts/jobs.json"
          golden report "$RUNNER_TEMP"/verdicts/**/*.json -o "$RUNNER_TEMP/report.html" --markdown "$GITHUB_STEP_SUMMARY"
          [ "$FAILED" = false ]
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: report
          path: ${{ runner.temp }}/report.html
          overwrite: true
