# Build and simulate on CPU runners, execute on GPU runners that have only a driver, then judge and report with no GPU.
# docs/ci.md explains it. tests/test_workflow.py plays its named steps.
name: golden
on:
  pull_request:
  push:
    branches: [main]
permissions:
  contents: read
env:
  BACKENDS: tilelang-cuda,tilelang-cutedsl,cute
  # The cells that `golden build` lists as unable to travel. Every other one must come back with a result.
  STAYING: host_wrapper or launcher_

jobs:
  build:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        arch: &archs [sm_80, sm_89, sm_90]
        shard: [1, 2]
    env:
      ARCH: ${{ matrix.arch }}
      SHARD: ${{ matrix.shard }}
    steps:
      - uses: actions/checkout@v4
      - &python
        uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - uses: actions/cache@v4
        with:
          path: ~/.cache/kernel-golden
          key: golden-${{ matrix.arch }}-${{ matrix.shard }}-${{ github.sha }}
          restore-keys: golden-${{ matrix.arch }}-${{ matrix.shard }}-
      - run: pip install -c constraints.txt '.[tilelang,cute,torch,nvcc]'
      - name: Build
        run: golden build --backend "$BACKENDS" --arch "$ARCH" --shard "$SHARD/2" -o "bundles/$SHARD"
      - uses: actions/upload-artifact@v4
        # A refusal that is not allowed fails the build, and the other cells should still run.
        if: ${{ !cancelled() }}
        with:
          name: bundle-${{ matrix.arch }}-${{ matrix.shard }}
          path: bundles
      # It finds the races that a GPU hides. The build has filled the cache, so nothing is compiled again.
      - name: Simulate
        run: pytest -q --golden-model --golden-backend "$BACKENDS" --golden-arch "$ARCH" --golden-shard "$SHARD/2"

  run:
    needs: build
    if: ${{ !cancelled() }}
    # Label each of your GPU runners with its arch.
    runs-on: [self-hosted, "${{ matrix.arch }}"]
    strategy:
      fail-fast: false
      matrix:
        arch: *archs
    steps:
      - uses: actions/checkout@v4
      - *python
      - run: pip install -c constraints.txt .
      - uses: actions/download-artifact@v4
        with:
          pattern: bundle-${{ matrix.arch }}-*
          merge-multiple: true
          path: bundles
      - name: Run
        run: for bundle in bundles/*; do golden run "$bundle" -o "results/${bundle##*/}"; done
      - uses: actions/upload-artifact@v4
        with:
          name: results-${{ matrix.arch }}
          path: results

  report:
    needs: run
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - *python
      - run: pip install -c constraints.txt '.[torch]'
      - uses: actions/download-artifact@v4
        with:
          pattern: results-*
          path: results
      - name: Judge
        run: pytest -q --golden-results results --golden-backend "$BACKENDS" --golden-require ran -k "not ($STAYING)" --golden-json cells.json
      - name: Report
        if: ${{ !cancelled() }}
        run: golden report cells.json -o report.html --markdown "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: report
          path: report.html
