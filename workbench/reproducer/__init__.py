"""One wrong step of a trace, as a folder that an engine's maintainer can run with only torch and safetensors."""
