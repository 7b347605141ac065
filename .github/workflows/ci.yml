name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  tests:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.12"]
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
          cache: pip
      - run: .ci/run

  catalogue:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
          cache: pip
      - run: pip install --constraint constraints.txt .
      - name: Check the catalogue
        run: gradconform run --out reports/ci
      - name: Write the job summary
        if: ${{ !cancelled() && hashFiles('reports/ci/report.md') }}
        run: cat reports/ci/report.md >> "$GITHUB_STEP_SUMMARY"
      - name: Compare with the committed report
        if: ${{ !cancelled() && hashFiles('reports/ci/results.json') }}
        run: gradconform diff reports/cpu reports/ci
      - uses: actions/upload-artifact@v6
        if: ${{ !cancelled() }}
        with:
          name: report
          path: reports/ci
