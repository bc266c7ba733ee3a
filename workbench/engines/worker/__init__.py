"""What every engine's `worker` shares. It runs in the engine's Python, and imports nothing else of `workbench`."""
