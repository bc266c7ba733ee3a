"""What runs in the Python that has transformers. Of `workbench` it imports only `engines.worker`."""
