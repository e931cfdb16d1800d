name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  # Everything, including the compiled kernels on the soft GPU, which needs these two versions.
  full:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Make room for PyTorch's CUDA build
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - name: Install nvcc 13, and choose PyTorch 2.14
        run: |
          pip install --target "$RUNNER_TEMP/cuda" "cuda-toolkit[nvcc,cudart,cccl]==13.0.*"
          cuda=$RUNNER_TEMP/cuda/nvidia/cu13
          ln -s lib "$cuda/lib64"
          echo "$cuda/bin" >> "$GITHUB_PATH"
          echo "CUDA_HOME=$cuda" >> "$GITHUB_ENV"
          echo "torch==2.14.*" > "$RUNNER_TEMP/constraints.txt"
          echo "PIP_CONSTRAINT=$RUNNER_TEMP/constraints.txt" >> "$GITHUB_ENV"
      - run: bash .ci/run

  # The tests that need no GPU, at each end of the supported versions. PyTorch brings its Triton.
  versions:
    name: ${{ matrix.name }}
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          # Triton 3.6's interpreter fails with NumPy 2.4. Its compiler does not.
          - { name: oldest, python: "3.11", packages: "'torch==2.10.*' 'numpy<2.4'" }
          - { name: newest, python: "3.13", packages: "torch" }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Make room for PyTorch's CUDA build
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: pip install ${{ matrix.packages }} -e ".[test]"
        env:
          STEREO_ACCEL_REQUIRE_CUDA: "1"
      - run: pytest -n auto

  wheel:
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      # The runner has no nvcc, so this also proves the build with NVIDIA's compiler from PyPI.
      - run: pip install build && python -m build
        env:
          STEREO_ACCEL_REQUIRE_CUDA: "1"
      - uses: actions/upload-artifact@v4
        with:
          name: distributions
          path: dist/
