# For your own repository: save this as .github/workflows/kernvet.yml, and set the two variables below.
name: kernvet

on:
  push:
  pull_request:
  schedule:
    - cron: "17 3 * * *"

env:
  KERNVET: ${{ vars.KERNVET }} # what pip installs: git+URL@commit of kernvet's repository, or a wheel's path
  KERNELS: tests/test_kernels.py # the files that declare your kernels

permissions:
  contents: read

jobs:
  verify:
    runs-on: ubuntu-latest # kernels declared for "cuda" need a runner with a GPU, and are reported as skipped here
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install "${KERNVET:?set the repository variable KERNVET}"

      - name: Check the same cases on every commit
        if: github.event_name != 'schedule'
        run: kernvet check $KERNELS --junit reports/kernvet.xml --html reports/kernvet.html

      - name: Draw new cases every night
        if: github.event_name == 'schedule'
        run: kernvet fuzz $KERNELS --seconds 300 --junit reports/kernvet.xml --html reports/kernvet.html

      # Unpack this in your checkout, and the page's `kernvet replay` commands work there.
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: kernvet
          include-hidden-files: true
          path: |
            reports/
            .kernvet/
