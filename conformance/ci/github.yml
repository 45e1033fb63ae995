# Copy this file to .github/workflows/conformance.yml.
# Replace OWNER/refrt@COMMIT with refrt's repository and a commit of it, and the backend with your own.
name: conformance
on: [push, pull_request]
permissions:
  contents: read

jobs:
  shard:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # Build your runtime here.
      - uses: OWNER/refrt@COMMIT
        with:
          backend: command:build/run-model
          name: ours
          shard: ${{ matrix.shard }}/${{ strategy.job-total }}
          expect: known.toml
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: shard-${{ matrix.shard }}
          path: refrt-report/report.json

  # Make this job the required check. It runs even if a shard fails, since GitHub counts a skipped check as passed.
  gate:
    needs: shard
    if: ${{ always() }}
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: actions/download-artifact@v4
        with:
          pattern: shard-*
          path: shards
      - uses: OWNER/refrt@COMMIT
        with:
          reports: shards
          expect: known.toml
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: conformance
          path: refrt-report
