"""What runs in the engine's own Python: `probe`, `kernel` and `trace`. Of `workbench` it imports only `engines.worker`.

The probe reports plain observations: which layers were built, and which tensor was written where. `observed.py` reads
them.
"""
