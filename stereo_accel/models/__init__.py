"""The architectures. Each records its constructor arguments in `settings`."""
