# PyMC3 on Theano-PyMC, as pip installs them.
name: gpuslab-pymc3
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.9
  - pip
  - pip:
      - .[theano-pymc]
      - hdf5plugin
      - hypothesis
      - pymc3==3.11.6
      - pytest
      - pytest-timeout
      - tensorstore
      - xarray<2023.8  # later ones, which PyMC3 would get, need a newer NumPy
      - zarr
