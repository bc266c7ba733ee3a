"""What runs in the engine's own Python: `probe` and `kernel`. Of `workbench` it imports only `engines.worker`.

The probe reports plain observations: which layers were built, and which tensor was written where. `observed.py` reads
them.
"""
