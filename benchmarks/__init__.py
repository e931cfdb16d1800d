"""Times stereo_accel beside plain PyTorch. docs/benchmarks.md has the method and the commands."""
