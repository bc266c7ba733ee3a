# From a clone: conda env create -f environment.yml
name: fp8-workbench
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pip
  - pip:
      # vLLM's official wheel pins the torch that it was built for; the other libraries come with the workbench.
      - vllm==0.35.0
      - .
