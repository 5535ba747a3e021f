name: CI

on:
  push:
  pull_request:
  schedule:
    - cron: "17 3 * * 1" # each Monday

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: ${{ github.event_name == 'schedule' && 120 || 40 }}
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          # The last one is the default.
          python-version: |
            3.13
            3.11
      - run: .ci/run
        if: github.event_name != 'schedule'
      - run: .ci/release
        if: github.event_name == 'schedule'
