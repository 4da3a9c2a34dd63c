name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Make room for the CUDA libraries
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: make test-all

  image:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - name: Make room for the CUDA libraries
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: docker build --tag fp8-server .
      - name: Serve a small checkpoint as an unprivileged user
        run: |
          docker run --detach --name server --user 12345 --publish 127.0.0.1:8080:80 \
            --volume "$PWD/tests/checkpoints/ct-static:/model:ro" fp8-server --model-id /model
          curl --fail --silent --show-error --retry 60 --retry-delay 2 --retry-all-errors 127.0.0.1:8080/health
          curl --fail --json '{"inputs": "The", "parameters": {"max_new_tokens": 8}}' 127.0.0.1:8080/generate
          docker exec server python3 /opt/healthcheck.py
          docker stop server
          test "$(docker wait server)" = 0
      - if: failure()
        run: docker logs server
