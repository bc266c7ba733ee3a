"""What runs in SGLang's own Python. Of `workbench` it imports only `engines.worker`."""
