"""What runs in the engine's own Python: `probe` and `kernel`. It imports nothing from the rest of `workbench`.

The probe reports plain observations: which layers were built, and which tensor was written where. `observed.py` reads
them.
"""
