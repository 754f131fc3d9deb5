name: tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

env:
  # The CPU builds of torch, which are gigabytes smaller.
  PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu

jobs:
  tox:
    name: ${{ matrix.env || format('{0} {1} {2}', matrix.python, matrix.torch, matrix.with) }}
    runs-on: ubuntu-latest
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.12", "3.13"]
        torch: [oldest, newest]
        with: [bare, extras]
        include:
          - { python: "3.11", torch: pinned, env: "lint,check" }
          - { python: "3.11", torch: lowest, env: "lowest" }
          - { python: "3.11", torch: contrib, env: "py311-huggingface,py311-kernels,py311-openvino,py311-tensorboard,py311-torchao" }
          - { python: "3.13", torch: contrib, env: "py313-huggingface,py313-kernels,py313-openvino,py313-tensorboard,py313-torchao" }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface
          key: pretrained-models
      - run: pip install tox
      - name: Run tox
        env:
          CELLS: ${{ matrix.env }}
          PYTHON: ${{ matrix.python }}
          REST: ${{ matrix.torch }}-${{ matrix.with }}
        run: tox -e "${CELLS:-py${PYTHON/./}-$REST}"
