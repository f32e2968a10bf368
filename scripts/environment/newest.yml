# The newest Python, with NumPy 2, zarr 3 and PyTensor.
name: gpuslab-newest
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.14
  - pytorch-cpu
  - pip
  - pip:
      - .[pytensor]
      - anndata
      - hdf5plugin
      - hypothesis
      - jax
      - pymc
      - pytest
      - pytest-timeout
      - tensorstore
      - zarr>=3
