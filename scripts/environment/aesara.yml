# The last release of Aesara.
name: gpuslab-aesara
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pip
  - pip:
      - .[aesara]
      - hdf5plugin
      - hypothesis
      - pytest
      - pytest-timeout
      - tensorstore
      - zarr<3
