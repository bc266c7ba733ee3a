"""The probe's own process. Any Python that has vLLM runs it, so it imports nothing from the rest of `workbench`.

It reports plain observations: which layers were built, and which tensor was written where. `observed.py` reads them.
"""
