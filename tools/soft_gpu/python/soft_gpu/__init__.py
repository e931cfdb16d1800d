"""The Python side of the soft GPU. `tools/soft_gpu/run` puts it on the path."""
